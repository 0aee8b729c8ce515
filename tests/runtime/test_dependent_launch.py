"""Launches that are merged, or that run concurrently through programmatic dependent launch."""

import pytest
import torch

from tests.cases import CASES, CASES_BY_NAME
from tests.checks import assert_identical, evaluate, make_grad_outputs
from tests.offline import make_offline_plans
from tileweld.autotune import search
from tileweld.hardware.properties import ARCHITECTURES
from tileweld.kernels import pointwise
from tileweld.planning import plan_cache
from tileweld.planning.layouts import allocate_temporary
from tileweld.planning.plan import WAIT_AT_ENTRY, Plan
from tileweld.runtime import dependent_launch, launcher

H100 = ARCHITECTURES["sm_90"]


def allocate_matrices(count):
    return [allocate_temporary((64, 512), torch.bfloat16) for _ in range(count)]


@pytest.mark.parametrize(
    ("copies", "group_sizes"),
    [
        ("ab ac", [2]),
        ("ab bc", [1, 1]),
        ("ab ca", [1, 1]),
        ("ab cb", [1, 1]),
        ("ab cd be", [2, 1]),
        ("ab bc ad", [1, 2]),
    ],
)
def test_only_independent_launches_are_grouped(copies, group_sizes):
    plan, views = Plan(H100, search.select_by_cost_model), dict(zip("abcde", allocate_matrices(5), strict=True))
    for input, out in copies.split():
        pointwise.plan_pointwise(plan, views[input], views[out])
    groups = dependent_launch.group_launches(plan.launches, H100)
    assert list(map(len, groups)) == group_sizes
    for group in groups:
        wait_flags = [launch.arguments[launch.kernel.arg_names.index(WAIT_AT_ENTRY)] for launch in group]
        assert wait_flags == [1] + [0] * (len(group) - 1)


@pytest.mark.parametrize(("arch", "m", "group_count"), [("sm_90", 64, 1), ("sm_90", 2**16, 3), ("sm_80", 64, 3)])
def test_small_gradient_launches_are_grouped_on_hopper(arch, m, group_count):
    *_, backward = make_offline_plans(CASES_BY_NAME["linear"], ARCHITECTURES[arch], b=1, m=m, k=256, n=2048)
    assert min(len(dependent_launch.group_launches(backward.launches, backward.device)), 3) == group_count


@pytest.mark.parametrize(("access", "launch_count"), [("reads rows", 1), ("writes rows", 2), ("reads sums", 2)])
def test_column_sums_are_merged_unless_a_launch_depends_on_them(access, launch_count):
    plan, (rows, other) = Plan(H100, search.select_by_cost_model), allocate_matrices(2)
    first, second = (allocate_temporary((512,), torch.float32) for _ in range(2))
    pointwise.plan_column_sum_reduction(plan, rows, first)
    copy = {"reads rows": (rows, other), "writes rows": (other, rows), "reads sums": (first.expand(64, 512), other)}
    pointwise.plan_pointwise(plan, *copy[access])
    pointwise.plan_column_sum_reduction(plan, other, second)
    assert [launch.kernel.fn.__name__ for launch in plan.launches].count("column_sums_kernel") == launch_count


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_launches_do_not_write_read_only_storages(case, monkeypatch):
    def format_checked_launch(codegen, launch):
        views = [
            codegen.format_tensor(view) for view in launch.get_views() if view.untyped_storage() in launch.read_only
        ]
        call, tensors = format_launch(codegen, launch), f"[{', '.join(views)}]"
        check = codegen.add_constant(assert_identical)
        return f"expected = [tensor.clone() for tensor in {tensors}]; {call}; {check}(expected, {tensors})"

    format_launch = launcher.LauncherCodegen.format_launch
    monkeypatch.setattr(launcher.LauncherCodegen, "format_launch", format_checked_launch)
    tensors = case.make_inputs(torch.bfloat16)
    assert evaluate(case.function, tensors, make_grad_outputs(case.reference, tensors))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("linear", {"m": 800, "k": 1024, "n": 4096}),
        ("linears", {"m": 1300, "k": 264, "n": 392}),
        ("mlp", {"m": 80, "k": 768, "n": 3072}),
        ("gated_mlp", {"m": 8, "k": 2048, "n": 4096}),
    ],
)
def test_concurrent_launches_match_serial_launches_bitwise(name, sizes, monkeypatch):
    """In a CUDA graph, only the kernels' own wait_flags order them. Each call's gradient is the next one's input."""
    monkeypatch.undo()  # the fill of each new buffer would serialize the launches
    case = CASES_BY_NAME[name]
    first, *rest = case.make_inputs(torch.bfloat16, b=1, **sizes)
    grads = make_grad_outputs(case.reference, [first, *rest])

    def run_chain():
        input, values = first, []
        for _ in range(4):
            values += evaluate(case.function, [input, *rest], grads)
            input = values[-len(rest) - 1]
        return values

    with monkeypatch.context() as patch:
        patch.setattr(dependent_launch, "_can_join_group", lambda *arguments: False)
        expected = run_chain()
    plan_cache.clear_plan_caches()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run_chain()
    for _ in range(50):
        for value in actual:
            value.fill_(torch.nan)
        graph.replay()
        assert all(map(torch.equal, actual, expected))
