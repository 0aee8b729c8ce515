"""The contract of `decode_attention`. It writes its inputs and has no backward kernels, so it is not in CASES."""

import random
from unittest import mock

import pytest
import torch

import tileweld as tw
from tests.cases import COMPILE_BACKEND, DEVICE, apply_rope
from tests.checks import assert_identical, assert_within_contract, list_kernel_names, make_random
from tileweld.autotune import search
from tileweld.dispatch import records
from tileweld.kernels.attention import DecodeAttentionTask
from tileweld.planning import plan_cache


def make_arguments(dtype=torch.bfloat16, lengths=(70, 0, 33), heads=(4, 2), head_dim=64, rotary_dim=64, capacity=80):
    """Return keyword arguments. The caches hold NaN from each sequence's position on."""
    batch_size, positions = len(lengths), torch.tensor(lengths, device=DEVICE)
    q, k, v = (make_random(batch_size, 1, count, head_dim, dtype=dtype).transpose(1, 2) for count in (*heads, heads[1]))
    is_unwritten = (torch.arange(capacity, device=DEVICE) >= positions[:, None])[:, None, :, None]
    k_cache, v_cache = (
        make_random(batch_size, heads[1], capacity, head_dim, dtype=dtype).masked_fill(is_unwritten, torch.nan)
        for _ in range(2)
    )
    angles = 3 * make_random(batch_size, 1, rotary_dim, dtype=dtype)
    arguments = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "positions": positions}
    return arguments | ({"cos": angles.cos(), "sin": angles.sin()} if rotary_dim else {})


def compute_expected(q, k, v, k_cache, v_cache, positions, cos=None, sin=None, scale=None, window=None, **options):
    """One sequence at a time, as transformers' eager attention computes it."""

    def normalize_heads(x, norm):
        if norm is None:
            return x
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        wide = wide - wide.mean(-1, keepdim=True) * (norm.kind == "layer")
        wide = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return (wide * (norm.weight.to(wide.dtype) + norm.weight_offset) + (0 if norm.bias is None else norm.bias)).to(
            x
        )

    q, k, outputs = normalize_heads(q, options.get("q_norm")), normalize_heads(k, options.get("k_norm")), []
    if cos is not None:
        q, k = (apply_rope(x, cos, sin).to(v.dtype) for x in (q, k))
    for index, position in enumerate(positions.expand(len(q)).tolist()):
        k_cache[index, :, position], v_cache[index, :, position] = k[index, :, 0], v[index, :, 0]
        start = options["starts"][index].item() if "starts" in options else 0
        start = min(max(start, 0 if window is None else position + 1 - window, 0), position)
        keys, values = (
            cache[index, :, start : position + 1].repeat_interleave(q.shape[1] // k.shape[1], 0)
            for cache in (k_cache, v_cache)
        )
        scores = q[index] @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if softcap := options.get("softcap"):
            scores = softcap * torch.tanh(scores / softcap)
        outputs.append(scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ values)
    return torch.stack(outputs)


def run_on_copies(function, arguments, dtype=None):
    """Return the output and both caches. With `dtype`, every floating-point tensor is converted first."""
    copies = {
        name: value.to(dtype or value.dtype, copy=True)
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in arguments.items()
    }
    return [function(**copies), copies["k_cache"], copies["v_cache"]]


def assert_accurate(arguments, function=tw.decode_attention, uses_kernels=True):
    expected = run_on_copies(compute_expected, arguments), run_on_copies(compute_expected, arguments, torch.float64)
    inputs = {name: value for name, value in arguments.items() if torch.is_tensor(value) and "cache" not in name}
    originals = [tensor.clone() for tensor in inputs.values()]
    with records.record_calls() as calls:
        out = function(**arguments)
    assert [isinstance(call, records.KernelCall) for call in calls] == [uses_kernels]
    assert_within_contract([out, arguments["k_cache"], arguments["v_cache"]], *expected)
    assert_identical(inputs.values(), originals)


def make_all_options(dtype, head_dim=64):
    weights = make_random(3, head_dim, dtype=dtype)
    return {
        "q_norm": tw.Norm.rms(weights[0] / 4, weight_offset=1.0),
        "k_norm": tw.Norm.layer(weights[1], weights[2]),
        "starts": torch.tensor([3, 5, 30], device=DEVICE),
        "scale": 0.2,
        "window": 50,
        "softcap": 4.0,
    }


@pytest.mark.parametrize("has_options", [False, True], ids=["plain", "all_options"])
@pytest.mark.parametrize(
    ("heads", "head_dim", "rotary_dim"),
    [((4, 2), 64, 64), ((2, 2), 128, 0), ((7, 1), 80, 20), ((2, 1), 256, 256), ((34, 2), 96, 96), ((1, 1), 5, 2)],
)
@pytest.mark.usefixtures("guarded_buffers")
def test_output_and_caches_are_accurate(dtype, heads, head_dim, rotary_dim, has_options):
    arguments = make_arguments(dtype, heads=heads, head_dim=head_dim, rotary_dim=rotary_dim)
    assert_accurate(arguments | (make_all_options(dtype, head_dim) if has_options else {}))


@pytest.mark.parametrize("length", [1, 130, 699])
@pytest.mark.usefixtures("guarded_buffers")
def test_every_configuration_is_accurate(dtype, length, monkeypatch):
    arguments = make_arguments(dtype, [length], heads=(3, 1), capacity=700)
    with records.record_calls() as calls:
        run_on_copies(tw.decode_attention, arguments)
    (choice,), launch_counts = calls[0].plan.choices, set()
    configs = choice.task.rank_configs(calls[0].plan.device)
    for config in configs if DEVICE == "cuda" else {config._replace(num_stages=2) for config in configs}:
        monkeypatch.setattr(DecodeAttentionTask, "rank_configs", lambda *_, config=config: [config])
        assert_accurate(arguments | {name: arguments[name].clone() for name in ("k_cache", "v_cache")})
        launch_counts.add(bool(config.programs_per_sm))
    assert launch_counts == {False, True}


def test_long_context_is_split():
    arguments = make_arguments(lengths=[8000], heads=(2, 1), capacity=8192)
    kernel_names = list_kernel_names(run_on_copies, tw.decode_attention, arguments)
    assert kernel_names == ["decode_attention_kernel", "merge_attention_splits_kernel"]
    assert_accurate(arguments)


@pytest.mark.parametrize("window", [1, 2, 34, 35, 2**40])
def test_window_includes_the_new_token(window):
    assert_accurate(make_arguments(torch.float32) | {"window": window})


@pytest.mark.usefixtures("guarded_buffers")
def test_any_strides_and_index_dtypes():
    arguments = make_arguments(lengths=(41, 41))
    packed = make_random(2, 2, 80, 2, 67)[..., 3:].permute(0, 1, 3, 2, 4)  # unaligned and token-major
    arguments |= {"k_cache": packed[0], "v_cache": packed[1], "positions": arguments["positions"][0].int()}
    arguments |= {
        "cos": arguments["cos"][:1],
        "sin": arguments["sin"][:1],
        "q": make_random(64, 1, 4, 2).permute(3, 2, 1, 0),
    }
    assert_accurate(arguments | {"starts": torch.tensor([-4, 0, 2**40], device=DEVICE)[::2]})


def test_token_dimension_is_optional():
    arguments = make_arguments()
    squeezed = arguments | {name: arguments[name].squeeze(-2) for name in ("q", "k", "v", "cos", "sin")}
    out, *caches = run_on_copies(tw.decode_attention, arguments)
    assert_identical(run_on_copies(tw.decode_attention, squeezed), [out.squeeze(2), *caches])


@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache", "v_cache"])
@pytest.mark.parametrize("capacity", [80, 1024], ids=["whole", "split"])
def test_nan_stays_in_its_head(name, capacity):
    arguments = make_arguments(lengths=(70,), capacity=capacity)
    arguments[name][0, 1, 0, 3] = torch.nan
    assert_accurate(arguments)


@pytest.mark.parametrize("name", ["v", "v_cache"])
@pytest.mark.parametrize("capacity", [80, 8192], ids=["whole", "split"])
def test_infinite_value_gives_an_infinite_output(name, capacity):
    arguments = make_arguments(torch.float32, lengths=(70,), heads=(2, 1), capacity=capacity)
    arguments[name][0, 0, 0, 3] = torch.inf
    out = tw.decode_attention(**arguments)
    assert out[..., 3].isposinf().all()
    assert out.isfinite().sum() == 2 * 63


def test_large_scores_do_not_overflow(dtype):
    arguments = make_arguments(dtype, rotary_dim=0, capacity=1024, lengths=(900,), heads=(2, 1))
    for name in ("q", "k", "k_cache"):
        arguments[name] = (8 * arguments[name]).round()  # the scores are exact in float32
    actual, exact = (
        run_on_copies(*call)
        for call in ((tw.decode_attention, arguments), (compute_expected, arguments, torch.float64))
    )
    torch.testing.assert_close(actual[0], exact[0].to(dtype), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("cause", ["float64", "head_dim", "cache_dtype", "gradient"])
def test_unsupported_call_falls_back(cause):
    arguments = make_arguments(torch.float64 if cause == "float64" else torch.float32)
    arguments |= make_all_options(arguments["q"].dtype)
    if cause == "head_dim":
        arguments = make_arguments(torch.float32, head_dim=264)
    if cause == "cache_dtype":
        arguments |= {name: arguments[name].double() for name in ("k_cache", "v_cache")}
    arguments["q"].requires_grad_(cause == "gradient")
    with records.record_calls() as calls:
        actual = run_on_copies(tw.decode_attention, arguments)
    assert [type(call) for call in calls] == [records.FallbackCall]
    expected = run_on_copies(compute_expected, arguments, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True, check_dtype=False)
    if cause == "gradient":
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), arguments["q"]) for out, *_ in (actual, expected)))


def test_empty_batch():
    assert tw.decode_attention(**make_arguments(lengths=()) | {"positions": make_random(0).long()}).shape == (
        0,
        4,
        1,
        64,
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q.expand(-1, -1, 2, -1), r"q has shape \[3, 4, 2, 64\]"),
        ("q", lambda q: q[:, :3], "kv_heads divides the heads of q"),
        ("v", lambda v: v[:1], r"v has shape \[1, 2, 1, 64\], expected \[3, 2, 1, 64\]"),
        ("v_cache", lambda cache: cache[:, :, :9], r"v_cache has shape \[3, 2, 9, 64\]"),
        ("v_cache", lambda cache: cache[:1].expand(cache.shape), "broadcast tensor cannot be written"),
        ("positions", lambda positions: positions.float(), "positions is torch.float32"),
        ("positions", lambda positions: positions[:2], r"positions has shape \[2\], expected \[3\]"),
        ("sin", lambda sin: None, "cos and sin must both"),
        ("cos", lambda cos: cos.expand(-1, 80, -1), r"cos has shape \[3, 80, 64\]"),
        ("window", lambda _: 0, "window is 0"),
        ("softcap", lambda _: -1.0, "softcap is -1.0"),
        ("k_norm", lambda _: tw.Norm.rms(make_random(3)), r"k_norm_weight has shape \[3\]"),
    ],
)
def test_invalid_argument_is_named_and_nothing_is_written(name, change, message):
    arguments = make_arguments()
    originals = [arguments["k_cache"].clone(), arguments["v_cache"].clone()]
    with pytest.raises(RuntimeError, match=message):
        tw.decode_attention(**arguments | {name: change(arguments.get(name))})
    assert_identical([arguments["k_cache"], arguments["v_cache"]], originals)


@pytest.mark.cpu
@pytest.mark.parametrize("position", [-1, 80, 2**32])
def test_position_outside_the_cache_is_an_assertion(position):
    with pytest.raises(IndexError, match="positions has an index"):
        tw.decode_attention(**make_arguments() | {"positions": torch.tensor(position)})


def test_autograd_detects_the_write():
    arguments, factor = make_arguments(), torch.ones((), device=DEVICE, requires_grad=True)
    product = (arguments["v_cache"] * factor).sum()
    tw.decode_attention(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_autocast_and_inference_mode_change_nothing():
    arguments = make_arguments(torch.float32)
    expected = run_on_copies(tw.decode_attention, arguments)
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        assert_identical(run_on_copies(tw.decode_attention, arguments), expected)


@pytest.mark.parametrize("backend", sorted({COMPILE_BACKEND, "inductor" if DEVICE == "cpu" else COMPILE_BACKEND}))
def test_compiled_call_writes_the_caches_without_recompiling(backend):
    torch.compiler.reset()
    compiled = torch.compile(tw.decode_attention, fullgraph=True, dynamic=True, backend=backend)
    for capacity, stance in ((80, "default"), (96, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_accurate(make_arguments(capacity=capacity) | make_all_options(torch.bfloat16), compiled)


def test_registered_op_passes_opcheck():
    arguments = make_arguments(torch.float32)
    tensors = [tensor.nan_to_num() for tensor in arguments.values()]
    options = *[None, None, 0.0] * 2, None, 9, None, None, False
    op_arguments = *tensors[:6], None, *tensors[6:], *[None] * 4, *options
    assert set(torch.library.opcheck(torch.ops.tileweld.decode_attention.default, op_arguments).values()) == {"SUCCESS"}


def test_new_capacity_shares_a_plan():
    lengths = random.Random(0).sample(range(100), 3)
    for capacity in (101, 103):
        tw.decode_attention(**make_arguments(lengths=lengths, capacity=capacity))
    arguments = make_arguments(lengths=lengths, capacity=107)
    with mock.patch.object(search, "make_plan", side_effect=AssertionError("the call was planned")):
        actual = run_on_copies(tw.decode_attention, arguments)
    plan_cache.clear_plan_caches()
    assert_identical(actual, run_on_copies(tw.decode_attention, arguments))


@pytest.mark.gpu
def test_cuda_graph_reads_the_positions_at_each_replay():
    arguments, graph = make_arguments(lengths=(900, 5), capacity=1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tw.decode_attention(**arguments)
    for _ in range(3):
        expected = run_on_copies(compute_expected, arguments), run_on_copies(compute_expected, arguments, torch.float64)
        graph.replay()
        assert_within_contract([out, arguments["k_cache"], arguments["v_cache"]], *expected)
        arguments["positions"] += 1


@pytest.mark.gpu
def test_autotuning_writes_only_the_new_token(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    with tw.tune("quick"):
        assert_accurate(make_arguments(lengths=(900, 5), capacity=1024))
