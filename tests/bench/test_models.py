"""`python -m bench.models`, on tiny models."""

import functools
import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tileweld as tw
from bench import report, timing
from bench.comparison import Options
from bench.models import run as models
from bench.models import variable_length
from bench.models.cases import get_all_workloads
from bench.models.compiled import compile_layers
from bench.models.first_step import FirstStepJob
from bench.models.measure import ModelJob
from bench.models.workload import FIRST_STEP, GENERATE, ModelWorkload, count_step_bytes
from bench.targets import PER_LAYER, REPEATED, check_targets
from tests.bench.helpers import OPTIONS, make_result, run_job

pytestmark = pytest.mark.cpu
_TINY_TEXT = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 50}
_TINY_LLAMA = _TINY_TEXT | {"intermediate_size": 32, "num_key_value_heads": 1}
TINY_MODELS = {
    "GPT-2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2},
    "Llama-1B": _TINY_LLAMA,
    "Llama-8B (8 layers)": _TINY_LLAMA,
    "Llama-8B": _TINY_LLAMA,
    "Qwen3-0.6B": _TINY_LLAMA | {"head_dim": 8},
    "Gemma 3 1B": _TINY_LLAMA | {"head_dim": 8},
    "BERT-base": _TINY_TEXT | {"intermediate_size": 32},
    "ViT-B/16": {"depth": 1, "embed_dim": 16, "num_heads": 2, "img_size": 32, "num_classes": 5},
    "Swin-T": {
        "depths": (1, 1),
        "embed_dim": 8,
        "num_heads": (1, 2),
        "img_size": 32,
        "window_size": 2,
        "patch_size": 8,
        "num_classes": 5,
    },
    "ConvNeXt-T": {"depths": (1,) * 4, "dims": (8,) * 4, "num_classes": 5},
}


def shrink_workload(workload):
    large = workload.architecture
    small = replace(large, config=large.config | TINY_MODELS[large.name], shallow_config={})
    batch_size, length = (1, 32) if large.kind == "vision" else (min(workload.batch_size, 2), 3)
    return replace(workload, architecture=small, batch_size=batch_size, length=length, prompt_length=4)


def get_tiny_workload(name):
    return shrink_workload(
        next(workload for workload in get_all_workloads() if name in f"{workload.name} {workload.pass_name}")
    )


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Replace Inductor with a backend that records each graph and runs it eagerly."""
    graphs, lookup_backend = [], torch._dynamo.lookup_backend

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch._dynamo, "lookup_backend", lambda name: record_graph if name == "inductor" else lookup_backend(name)
    )
    torch._dynamo.reset()
    return graphs


def skip_repeated_steps(monkeypatch):
    """Skip warm-up and cache the result of a step without options: the interpreter takes a second for each."""
    make_step = ModelWorkload.make_step

    def make_cached_step(*arguments):
        step = make_step(*arguments)
        cached_step = functools.cache(step)
        return lambda **options: step(**options) if options else cached_step()

    monkeypatch.setattr(ModelWorkload, "make_step", make_cached_step)
    for job_class in (ModelJob, variable_length.VariableLengthJob):
        monkeypatch.setattr(job_class, "run_warm_up_steps", lambda *_: None)
    monkeypatch.setattr(variable_length.VariableLengthJob, "make_repeated_run", lambda _: lambda: None)
    monkeypatch.setattr(variable_length, "get_length_pairs", lambda *_: [(2,)])


def get_attention_masks(graph):
    calls = graph.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    return [call.kwargs["attn_mask"] and call.kwargs["attn_mask"].meta["example_value"] for call in calls]


def test_shallow_models_have_every_kind_of_layer():
    for architecture in {
        workload.architecture.name: workload.architecture for workload in get_all_workloads()
    }.values():
        if architecture.name != "Swin-T":  # which reads a tensor as it is built
            deep, shallow = (architecture.build_model("meta", torch.bfloat16, shallow) for shallow in (False, True))
            assert len(list(shallow.parameters())) < len(list(deep.parameters())) / 2
            assert {weight.shape for weight in shallow.parameters()} == {weight.shape for weight in deep.parameters()}


def test_command_checks_times_and_profiles_every_model(run_command, monkeypatch, capsys):
    workloads = [shrink_workload(workload) for workload in get_all_workloads()]
    monkeypatch.setattr(models, "get_all_workloads", lambda: workloads)
    run_command(models.main, "bert", "--skip", "new length", "--profile", "--baselines", "eager")
    assert "device busy" in capsys.readouterr().out
    skip_repeated_steps(monkeypatch)
    results, page = run_command(models.main, "--skip", "BERT-base 1×", "BERT-base 2×3", "--baselines", "eager")
    assert (
        len(results) == len({report.get_key(result) for result in results}) == len(workloads) - 2
    )  # two need the compile baseline
    assert all(result["relative_errors"]["tileweld"] < 0.05 and result["launches"]["tileweld"] for result in results)
    assert "| 2.00× eager | 2.00× best without compile, Liger, per-layer (1.2); Liger did not run" in page


def test_step_bytes_count_an_embedding_table_only_as_the_head():
    tied, untied = (get_tiny_workload(name).build_model("meta") for name in ("Llama-1B 1×64", "Llama-8B 1×64"))
    assert count_step_bytes(tied) == count_step_bytes(untied) == 2 * tied.num_parameters() < 2 * untied.num_parameters()


def test_per_layer_compile_counts_as_the_best_baseline():
    result = make_result(microseconds={"tileweld": 100, "eager": 300, PER_LAYER: 80}, targets={"eager": 2, "best": 1})
    assert "| 0.08 | | 0.80× per-layer | 3.00× eager (2); **missed:** 0.80× best (1) |" in " ".join(
        models._format_result(result).split()
    )
    for workload in get_all_workloads():
        if workload.headline:
            assert ("compile" if workload.pass_name == GENERATE else PER_LAYER) in workload.baselines


def test_every_architecture_names_its_layer_class():
    for workload in {
        workload.architecture.name: shrink_workload(workload) for workload in get_all_workloads()
    }.values():
        compile_layers(workload.build_model("cpu"), workload.architecture.layer_class_name, backend="eager")
    with pytest.raises(ValueError, match="no submodule of class 'Block'"):
        compile_layers(torch.nn.Linear(1, 1), "Block")


@pytest.mark.parametrize(("name", "expected_dtype"), [(", LoRA", torch.bfloat16), ("float32 LoRA", torch.float32)])
def test_lora_adapters_have_the_dtype_in_the_name(name, expected_dtype):
    parameters = get_tiny_workload(name).build_model("cpu").parameters()
    assert {parameter.dtype for parameter in parameters if parameter.requires_grad} == {expected_dtype}


def test_compiled_bert_has_no_mask_that_fused_attention_rejects(compiled_graphs):
    workload = get_tiny_workload("BERT-base 64×512")
    model = workload.build_model("cpu")
    for name in ("compile", PER_LAYER):
        workload.make_step(name, model, torch._dynamo.lookup_backend("inductor"))()
    (whole_model_mask,), (per_layer_mask,) = map(get_attention_masks, compiled_graphs)
    assert whole_model_mask.stride(-1) == 1
    assert per_layer_mask is None


def test_generate_reuses_its_static_cache_and_compiled_graph(compiled_graphs, monkeypatch):
    backend = torch._dynamo.lookup_backend("inductor")
    monkeypatch.setattr("transformers.CompileConfig._compile_all_devices", True)
    monkeypatch.setattr(
        "transformers.CompileConfig.to_dict", lambda self: {"backend": backend, "dynamic": self.dynamic}
    )
    workload = get_tiny_workload("Llama-1B 1×64 generate")
    model = workload.build_model("cpu")
    step = workload.make_step("compile", model)
    first_keys, second_keys = (step(return_dict_in_generate=True).past_key_values.layers[0].keys for _ in range(2))
    assert first_keys is second_keys
    torch.testing.assert_close(
        workload.compute_outputs(step), workload.compute_outputs(workload.make_step("eager", model))
    )
    assert len(compiled_graphs) == 1


def test_variable_lengths_never_repeat_and_have_equal_means(monkeypatch):
    workload = next(workload for workload in get_all_workloads() if workload.min_length)
    job = variable_length.VariableLengthJob(workload, Options(device="cpu"))
    lengths = {name: [] for name in job.comparison.names}
    for name in lengths:
        job.steps[name] = lambda length=None, name=name: length and lengths[name].append(length)
        job.run_warm_up_steps(name, job.steps[name])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(
        timing, "_measure_mean_us", lambda run, call_count, _: [run() for _ in range(call_count)] and 10
    )
    runs = {name: job.make_timed_run(name) for name in lengths}
    assert job.measure_times(runs) == dict.fromkeys(lengths, 5)
    for _ in range(2):  # as --profile does
        runs["tileweld"]()
    all_lengths = list(itertools.chain(*lengths.values()))
    assert len(set(all_lengths)) == len(all_lengths)
    assert set(all_lengths) <= set(range(257, 512))
    for implementation_lengths in lengths.values():
        assert {sum(pair) for pair in itertools.batched(implementation_lengths, 2)} == {257 + 512}
        assert len({length % 16 for length in implementation_lengths[:16]}) == 16
        assert len({length % 16 for length in implementation_lengths[16:32]}) == 16


@pytest.mark.parametrize("name", ["eager", "tileweld"])
def test_only_baselines_disable_cudnn_attention_at_variable_lengths(name, monkeypatch):
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention

    def record_attention(query, *args, **kwargs):
        calls.append((query.shape[2], torch.backends.cuda.cudnn_sdp_enabled()))
        return attention(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_attention)
    workload = get_tiny_workload("without cuDNN")
    workload.make_step(name, workload.build_model("cpu"))(length=2)
    assert calls == [(2, name == "tileweld")]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_repeated_length_has_the_mean_of_the_new_lengths(monkeypatch):
    workload, lengths = next(workload for workload in get_all_workloads() if REPEATED in workload.targets), []
    monkeypatch.setattr(ModelWorkload, "build_model", lambda *_: None)
    monkeypatch.setattr(ModelWorkload, "make_step", lambda *_: lambda length: lengths.append(length))
    variable_length.VariableLengthJob(workload, Options(device="cpu")).make_repeated_run()()
    assert lengths == [384, 385] * 3


def test_warm_up_reserves_memory_only_after_compiling(no_gpu, compiled_graphs, monkeypatch):
    workload, reservations = shrink_workload(get_all_workloads()[0]), []
    architecture = workload.architecture
    architecture = replace(architecture, config=architecture.config | {"n_layer": 2}, shallow_config={"n_layer": 1})
    job = ModelJob(replace(workload, architecture=architecture), Options(device="cpu"))
    monkeypatch.setattr(tw, "patch", lambda *_, **__: None)  # the interpreter is slow, and is not under test here
    job.warm_up(lambda gib: reservations.append((len(compiled_graphs), round(gib / workload.eager_peak_gib, 2))))
    whole_model, layer, head = [(0, 0), (1, 0.75)], [(1, 0), (2, 0.4)], [(2, 0), (3, 0.4)]
    assert reservations[:8] == [(0, 0), *whole_model, (1, 0), *layer, *head]
    assert list(job.measure()[0]["microseconds"]) == ["compile", PER_LAYER, "eager", "tileweld"]
    assert len(compiled_graphs) == 3  # the full model reuses the graphs of the shallow one


def test_liger_changes_only_its_own_step(monkeypatch):
    from transformers.models.llama import modeling_llama

    original_rope, calls = modeling_llama.apply_rotary_pos_emb, []

    def apply_liger(model):
        modeling_llama.apply_rotary_pos_emb = lambda *tensors: calls.append("Liger") or original_rope(*tensors)

    monkeypatch.setitem(
        sys.modules, "liger_kernel.transformers", SimpleNamespace(apply_liger_kernel_to_llama=apply_liger)
    )
    workload = get_tiny_workload("LoRA")
    model = workload.build_model("cpu")
    for name in ("eager", "Liger", "eager"):
        workload.make_step(name, model)()
    assert calls == ["Liger"]
    assert modeling_llama.apply_rotary_pos_emb is original_rope


def test_first_step_is_timed_in_a_new_process(forked_processes):
    (workload,) = (workload for workload in get_all_workloads() if workload.variant == FIRST_STEP)
    (result,) = run_job(FirstStepJob(shrink_workload(workload), OPTIONS))
    assert result["microseconds"]["tileweld"] > 0
    assert check_targets(result) == ["best did not run"]
