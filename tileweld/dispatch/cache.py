"""Finds the runner of a repeated call with guards, which take a third of the time of building its dispatch key."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tileweld.compat.dispatch_state import FORWARD_AD_LEVEL, are_deterministic_algorithms_enabled, get_fp32_precision
from tileweld.compat.tensor_guards import make_tensor_guard
from tileweld.dispatch import buckets
from tileweld.dispatch.key import DispatchKey, Sizes, get_autocast_dtype, get_dispatch_key
from tileweld.planning.plan_cache import PlanCache, make_plan_cache

type GuardedRunner = Callable[..., tuple[Any, ...] | None]
_MAX_GUARDED_RUNNERS = 8  # per combination of options and shape of the first tensor


_guard_factories = make_plan_cache()  # by signature


class DispatchCache:
    """Runners by dispatch key. From its second cache hit, a call is matched by guards and builds no key.

    `owner` and `extra_sizes` are arguments of `get_bucket_key`.
    """

    def __init__(
        self, uses_gemm: bool, make_cache: Callable[[], PlanCache], owner: Hashable, extra_sizes: Sizes = ()
    ) -> None:
        self.uses_gemm, self.owner, self.extra_sizes = uses_gemm, owner, extra_sizes
        self.guarded_runners = make_cache()  # by (options, shape of the first tensor)
        self.runners = make_cache()  # by dispatch key

    def run(self, tensors: Sequence[Any], options: Any) -> tuple[Any, ...] | None:
        """Run the call and return its outputs, or return None if it has to be planned."""
        try:
            candidates = self.guarded_runners.get((options, tensors[0].shape), ())
        except (AttributeError, TypeError, RuntimeError):  # not a tensor, an unhashable option, or a nested tensor
            return None
        for run_guarded in candidates:
            if (outputs := run_guarded(*tensors)) is not None:
                return outputs
        if (key := get_dispatch_key(tensors, options, self.uses_gemm)) is None:
            return None
        if (run := self.runners.get(key)) is None:
            run = buckets.find_runner(self.get_bucket_key(key, tensors))
            return None if run is None else self.runners.insert(key, run)(*tensors)
        if len(candidates) < _MAX_GUARDED_RUNNERS:
            add_guards = _guard_factories.get(key[0])
            add_guards = add_guards or _guard_factories.insert(key[0], _make_guard_factory(tensors, self.uses_gemm))
            run_guarded = add_guards(run, make_tensor_guard([tensor for tensor in tensors if tensor is not None]))
            self.guarded_runners.insert((options, tensors[0].shape), (*candidates, run_guarded))
        return run(*tensors)

    def get_bucket_key(self, key: DispatchKey, tensors: Sequence[Any]) -> buckets.BucketKey:
        return buckets.get_bucket_key(self.owner, key, tensors[0].shape, self.extra_sizes)


def _make_guard_factory(tensors: Sequence[Tensor | None], uses_gemm: bool) -> Callable[..., GuardedRunner]:
    """Generate a function from a runner and a tensor guard to a guarded runner, for the signature of `tensors`.

    The guarded runner calls the runner if its arguments pass the tensor guard and have that signature, and otherwise
    returns None.
    """
    names = [f"t{index}" for index in range(len(tensors))]
    named_tensors = {name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor is not None}
    namespace: dict[str, Any] = {"forward_ad": forward_ad}
    conditions = [f"{name} is None" for name in names if name not in named_tensors]
    # A nested tensor must not reach `check_tensors`. The first tensor is not nested, since the caller read its shape.
    conditions += [f"not getattr({name}, 'is_nested', True)" for name in list(named_tensors)[1:]]
    conditions += [f"check_tensors({', '.join(named_tensors)})", f"forward_ad.{FORWARD_AD_LEVEL} < 0"]
    # A tensor whose storage was freed has the address 0.
    conditions += [
        f"(address := {name}.data_ptr()) and address & 15 == {tensor.data_ptr() & 15}"
        for name, tensor in named_tensors.items()
    ]
    for index, (getter, *arguments) in enumerate(_list_setting_getters(named_tensors["t0"], uses_gemm)):
        namespace |= {f"get_setting{index}": getter, f"expected{index}": getter(*arguments)}
        conditions.append(f"get_setting{index}({', '.join(map(repr, arguments))}) == expected{index}")
    parameters = ", ".join(names)
    body = f"lambda {parameters}: run({parameters}) if {' and '.join(conditions)} else None"
    return eval(f"lambda run, check_tensors: {body}", namespace)


def _list_setting_getters(first_tensor: Tensor, uses_gemm: bool) -> list[tuple[Any, ...]]:
    """Return (getter, *arguments) for each setting that the plan depends on and the tensor guard does not check."""
    getters: list[tuple[Any, ...]] = [(torch.is_grad_enabled,), (are_deterministic_algorithms_enabled,)]
    autocast_dtype = get_autocast_dtype(first_tensor)
    if uses_gemm and (autocast_dtype or first_tensor.dtype) == torch.float32:
        getters.append((get_fp32_precision, "cuda", "matmul"))
    if autocast_dtype is not None:
        getters.append((torch.get_autocast_dtype, first_tensor.device.type))
    return getters
