"""The cache of plans that serve a bucket of shapes, so that a new sequence length or batch size needs no planning."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from tileweld.dispatch.key import DispatchKey, Sizes
from tileweld.planning.plan import Runner
from tileweld.planning.plan_cache import make_plan_cache

type Binder = Callable[[Sizes], Runner | None]  # returns None for sizes that its plan does not serve

_MAX_PLANS_PER_BUCKET = 32  # guards divide a bucket where the launches change, such as where split-K starts

_binders = make_plan_cache()  # by family and bucket; the newest is first


class BucketKey(NamedTuple):
    family: Hashable  # equal for calls that differ only in `sizes`
    bucket: tuple[int, int]  # it only shortens the search, since each plan has its own guards
    sizes: Sizes


def get_bucket_key(owner: Hashable, key: DispatchKey, first_shape: Sequence[int], extra_sizes: Sizes = ()) -> BucketKey:
    """`owner` identifies the operator and the pass, and `first_shape` is that of the call's first tensor."""
    signature, sizes = key
    *outer_shape, width = first_shape or (1,)
    family = owner, signature, torch.is_inference_mode_enabled()  # a plan that skipped tuning serves no other mode
    return BucketKey(family, ((math.prod(outer_shape) - 1).bit_length(), (width - 1).bit_length()), sizes + extra_sizes)


def find_runner(key: BucketKey) -> Runner | None:
    for bind in _binders.get(key[:2], ()):
        if (run := bind(key.sizes)) is not None:
            return run
    return None


def add_binder(key: BucketKey, bind: Binder) -> None:
    _binders.insert(key[:2], (bind, *_binders.get(key[:2], ()))[:_MAX_PLANS_PER_BUCKET])
