import json
import random
from collections import Counter

import msgspec
import pytest

from ebpf_trace.profile.file import BadProfile, from_json, to_json
from ebpf_trace.profile.merge import fold
from ebpf_trace.profile.stacks import DEEPEST, STATES, Frame, StackTime, pack, unpack
from tests.made_up_jobs import SECOND, own, process, profile, sampled

MEMCPY = Frame("memcpy", "libc.so.6")
DEEP = StackTime((own("main", 3), own("step", 9), own("at", 4, inlined=True), MEMCPY), "user", SECOND)


def by_state(rows):
    totals = Counter()
    for row in rows:
        totals[row.state] += row.time_ns
    return totals


def test_whole_stacks_come_back_as_they_went_in():
    rows = {DEEP, StackTime(DEEP.frames[:2], "io", 7), StackTime((), "sleep", 3)}
    assert set(pack(rows, whole=True)) == rows


def test_other_stacks_begin_at_the_function_that_they_are_charged_to():
    assert list(pack([DEEP], whole=False)) == [DEEP._replace(frames=DEEP.frames[1:])]
    assert DEEP.charged.function == "at"
    assert (StackTime((MEMCPY,), "user", 1).charged, StackTime((), "user", 1).charged) == (MEMCPY, None)


def test_endless_recursion_keeps_its_innermost_frames():
    [row] = pack([StackTime((own("f", 1),) * 5000 + (MEMCPY,), "user", 9)], whole=True)
    assert (len(row.frames) <= DEEPEST, row.frames[-1], row.time_ns) == (True, MEMCPY, 9)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("name_length", "depth"), [(4, 2), (4, 30), (40, 12), (100, 60)])
def test_packed_stacks_are_small_and_keep_each_states_total_and_the_largest_stack(whole, name_length, depth):
    draw = random.Random(depth)
    functions = [own(f"{n}".ljust(name_length, "f"), draw.randrange(1, 9000), f"file{n % 40}.cpp") for n in range(300)]
    rows = [
        StackTime(tuple(draw.choices(functions, k=depth)), draw.choice(STATES), draw.randrange(1, 86_400 * SECOND))
        for _ in range(600)
    ]
    largest = StackTime((own("hot", 1),), "user", 10**6 * SECOND)
    packed = pack([*rows, largest], whole)
    assert len(msgspec.json.encode(packed)) < 7500
    assert by_state(packed) == by_state([*rows, largest])
    assert largest in packed


def test_equal_stacks_of_several_trees_are_added():
    other = StackTime((own("dump", 1),), "io", 5)
    trees = [pack([DEEP], whole=True), pack([other._replace(time_ns=2 * SECOND), DEEP], whole=True)]
    assert sorted(unpack(trees), key=lambda row: row.state) == [
        other._replace(time_ns=2 * SECOND),
        DEEP._replace(time_ns=2 * SECOND),
    ]


def test_a_sum_of_processes_is_whole_only_if_all_are():
    whole, part = (process(stacks=pack([DEEP], each)) for each in (True, False))
    assert fold([whole, whole, process()]).stacks.whole
    assert list(fold([whole, part]).stacks) == [StackTime(DEEP.frames[1:], "user", 2 * SECOND)]


def test_stacks_survive_a_file():
    assert from_json(to_json(sampled())).processes == sampled().processes


def test_a_name_from_a_file_is_made_printable():
    job = profile(process(stacks=pack([StackTime((own("\x1b[2J"),), "user", 1)], whole=True)))
    [row] = from_json(to_json(job)).processes[0].stacks
    assert row.charged.function == r"\x1b[2J"


@pytest.mark.parametrize(
    "damage",
    [
        {"frames": [[1, 0, 0, 0, 1, 0]]},
        {"frames": [[-1, 0, 0, 0, 1, 0]]},
        {"frames": [[0, 1, 0, 0, 1, 0]]},
        {"frames": [[0, -1, 0, 0, 1, 0]]},
        {"frames": [[0, 0, 0]]},
        {"frames": [[number, 0, 0, 0, 1, 0] for number in range(DEEPEST + 1)]},
        {"times": [[2, 0, 5]]},
        {"times": [[1, len(STATES), 5]]},
        {"times": [[1, 0, -5]]},
        {"times": "many"},
        {"names": [7]},
    ],
)
def test_damaged_stacks_are_a_clear_error(damage):
    document = json.loads(to_json(profile(process())))
    sound = {"names": ["f"], "frames": [[0, 0, 0, 0, 1, 0]], "times": [[1, 0, 5]]}
    document["processes"][0]["stacks"] = sound
    assert len(list(from_json(json.dumps(document)).processes[0].stacks)) == 1
    document["processes"][0]["stacks"] = sound | damage
    with pytest.raises(BadProfile, match=r"^p.json is damaged at processes\[0\].stacks"):
        from_json(json.dumps(document), "p.json")
