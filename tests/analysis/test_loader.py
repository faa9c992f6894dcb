"""What is said of a rank that waits for its data loader, on ranks whose time is given."""

from dataclasses import replace

import pytest

from ebpf_trace.analysis.cause import cause_of
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.profile.model import Region
from ebpf_trace.profile.stacks import Frame
from tests.made_up_jobs import process, with_stacks


def line(function, number):
    return Frame(function, "train.py", "train.py", number, own=True, python=True)


NEXT = Frame("__next__", "torch/utils/data/dataloader.py", "dataloader.py", 700, python=True)
FETCH = Frame("default_loader", "torchvision/datasets/folder.py", "folder.py", 280, python=True)
POLL, LOOP, ITEM = Frame("poll", "libc.so.6"), line("train", 26), line("__getitem__", 20)


def worker(*rows):
    return with_stacks(process(), *rows, ((POLL,), "sleep", 10 - sum(seconds for _, _, seconds in rows)))


def rank(number, asleep, helpers):
    rows = ((line("train", 28),), "user", 4), (asleep or (LOOP,), "sleep" if asleep else "waiting", 6)
    return Waiting(with_stacks(process(rank=number), *rows), 10**10, 0, {}, False, helpers=helpers)


def said(*helpers, asleep=(LOOP, NEXT, POLL)):
    usual = [worker(((line("decode", 9),), "user", 2))]
    found = cause_of([rank(1, asleep, helpers)], [rank(0, None, usual), rank(2, None, usual)], 0.6, None)
    assert found.name == "sleep"
    return found.text.removeprefix("it waits for its DataLoader (train.py:26)")


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([((ITEM,), "sleep", 9)], "sleeps in `__getitem__` (train.py:20)"),
        ([((ITEM,), "io", 9)], "waits for I/O in `__getitem__` (train.py:20)"),
        ([((line("decode", 9),), "user", 2), ((ITEM,), "user", 7)], "computes in `__getitem__` (train.py:20)"),
        ([((FETCH,), "io", 9)], "waits for I/O"),
        ([((ITEM,), "user", 2), ((ITEM,), "preempted", 8)], "waits for a CPU"),
    ],
)
def test_it_says_what_the_worker_does_more_of(rows, text):
    assert said(worker(*rows)) == f", whose worker {text}"


def test_an_idle_helper_is_no_worker():
    busy = worker(((ITEM,), "sleep", 9))
    assert said(busy, worker()).startswith(", whose worker sleeps in")
    assert said(busy, busy).startswith(", whose workers sleep in")


def test_workers_that_show_nothing_are_not_blamed():
    assert said() == said(worker(((line("decode", 9),), "user", 2))) == ""


def test_a_sleep_elsewhere_is_not_put_down_to_the_loader():
    assert said(worker(((ITEM,), "sleep", 9)), asleep=(LOOP,)).startswith("it sleeps in `train` (train.py:26)")
    assert said(asleep=(LOOP, NEXT, ITEM)).startswith("it sleeps in `__getitem__` (train.py:20)")


@pytest.mark.parametrize(("others_s", "most_cost"), [(9, 0), (8.1, 0.1), (4.5, 0.5), (0.9, 0.9)])
def test_the_other_ranks_loaders_limit_what_the_late_one_costs(others_s, most_cost):
    late = rank(1, (LOOP, NEXT, POLL), [worker(((ITEM,), "sleep", 9))])
    found = cause_of([late], [rank(0, None, [worker(((ITEM,), "sleep", others_s))])], 0.6, None)
    assert found.text.endswith("whose worker sleeps in `__getitem__` (train.py:20)")
    assert found.most_cost == pytest.approx(most_cost)
    assert ("every rank needs a faster loader" in found.cure) == (most_cost < 0.25)


@pytest.mark.parametrize(("seconds", "text"), [(6, "it waits for its DataLoader, whose worker"), (1, "it sleeps for")])
def test_the_loaders_region_shows_a_wait_that_no_look_has_placed(seconds, text):
    late = rank(1, (POLL,), [worker(((ITEM,), "sleep", 9))])
    region = Region("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 100, seconds * 10**9)
    late = replace(late, process=replace(late.process, regions=(region,)))
    assert cause_of([late], [rank(0, None, [])], 0.6, None).text.startswith(text)
