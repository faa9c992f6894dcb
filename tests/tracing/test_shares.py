"""The rule by which tables are shared out, and the cache whose size users control."""

import random
from collections import Counter

from ebpf_trace.lru import Lru
from ebpf_trace.tracing.shares import Multiples, Shares, Tenant


def take_all(shares, tenant):
    taken = 0
    while shares.take(tenant):
        taken += 1
    return taken


def test_each_job_and_each_user_leaves_some_for_the_next():
    shares = Shares(1000, Multiples(job=3, user=4))
    assert [take_all(shares, Tenant(1, job)) for job in "abc"] == [750, 50, 0]
    assert take_all(shares, Tenant(2, "a")) == 150


def test_without_multiples_the_first_may_take_everything():
    assert take_all(Shares(10, None), Tenant(1, "a")) == 10


def test_many_at_once_fit_just_when_they_would_one_by_one():
    chance = random.Random(11)
    shares, held = Shares(500, Multiples(1, 2)), Counter()
    for _ in range(300):
        tenant, entries = Tenant(chance.randrange(3), chance.randrange(3)), chance.randint(1, 200)
        singly = take_all(shares, tenant)
        shares.give_back(tenant, singly)
        assert shares.take(tenant, entries) == (entries <= singly)
        held[tenant] += entries * (entries <= singly)
        leaver = chance.choice(list(held))
        shares.give_back(leaver, held.pop(leaver))
    for tenant, entries in held.items():
        shares.give_back(tenant, entries)
    assert take_all(shares, Tenant(0, 0)) == 250


def test_the_cache_drops_what_was_used_longest_ago():
    cache = Lru(10)
    cache.put("a", 1, size=4)
    cache.put("b", 2, size=4)
    assert cache.get("a") == 1
    cache.put("c", 3, size=4)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]
    cache.put("huge", 4, size=11)
    assert cache.get("huge") is None
