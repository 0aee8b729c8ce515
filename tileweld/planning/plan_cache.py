"""Bounded caches of runners, which can all be cleared when a setting changes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

MAX_PLANS = 2048  # per cache

_lock = threading.RLock()


class PlanCache(OrderedDict[Hashable, Any]):
    """Runners by dispatch key. A full cache evicts its oldest entry; tracking recent use would slow down every hit."""

    def insert(self, key: Hashable, value: Any) -> Any:
        with _lock:
            self[key] = value
            if len(self) > MAX_PLANS:
                self.popitem(last=False)
        return value


_plan_caches: list[PlanCache] = []


def make_plan_cache() -> PlanCache:
    _plan_caches.append(PlanCache())
    return _plan_caches[-1]


def clear_plan_caches() -> None:
    """Force every call to be planned again, so that changed settings and choices take effect."""
    with _lock:
        for cache in _plan_caches:
            cache.clear()
