from tileweld.planning.plan_cache import MAX_PLANS, PlanCache


def test_full_cache_evicts_only_its_oldest_entry():
    cache = PlanCache()
    for key in range(MAX_PLANS + 2):
        assert cache.insert(key, -key) == -key
    assert list(cache) == list(range(2, MAX_PLANS + 2))
