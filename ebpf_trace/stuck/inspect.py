"""Finds where some processes are, and whether they move on. `stuck` and the tracer both look with it."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.profile.model import InFlight, Location, ThreadStack
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck import progress
from ebpf_trace.stuck.children import Children, children_of
from ebpf_trace.stuck.observe import Observed, observe
from ebpf_trace.stuck.other_threads import free_threads
from ebpf_trace.stuck.places import Placed, Places, with_operation
from ebpf_trace.stuck.polling import is_poll
from ebpf_trace.stuck.python_threads import PythonThreads
from ebpf_trace.stuck.recover import with_arguments
from ebpf_trace.stuck.verdict import Evidence, judge_process, judge_thread
from ebpf_trace.stuck.waiting import process_waits_for, thread_waits_for

_MOST_STACKS = 16
_SLEEPS = (WaitsFor.TIMER, WaitsFor.SLEEP)


class Seen(NamedTuple):
    """What an inspection found of one process. The fields are those of a `Process`."""

    state: str
    site: Location | None = None
    in_flight: tuple[InFlight, ...] = ()
    quiet: bool = False
    """Neither a thread nor a child that it may be waiting for was seen to make progress."""
    free_threads: int = 0
    waits_for: WaitsFor | None = None
    """One that is not quiet has `TIMER` if it counts as making progress only because a nap will soon end."""
    thread_stacks: tuple[ThreadStack, ...] = ()
    notes: tuple[str, ...] = ()
    mark: int = 0
    """This field and the next are those of `progress.Judged`."""
    idle_threads: tuple[int, ...] = ()
    watched_ns: tuple[int, int] = (0, 0)
    """The span of the monotonic clock that this holds for."""
    unread_python: str | None = None
    """The note for an interpreter that could not be read."""


def inspect(images: Sequence[ProcessImage], modules: Modules, wait_s: float) -> dict[ProcessImage, Seen]:
    """Watches the processes, and their children, for `wait_s`."""
    with ExitStack() as resources:
        children = children_of(images, modules, resources)
        in_families = {each for image, below in children.items() if below.images for each in (image, *below.images)}
        with ExitStack() as reading:
            python = PythonThreads(children, reading)
            observed = observe(list(children), python, in_families, wait_s)
        threads: dict[ProcessImage, list[Placed]] = defaultdict(list)
        for thread, evidence in observed.evidence.items():
            threads[thread.image].append((thread.image, evidence, judge_thread(evidence)))
        places = Places(each for theirs in threads.values() for each in theirs)

        seen: dict[ProcessImage, Seen] = {}
        for image in sorted(children, key=lambda each: len(children[each].images)):  # Children come before parents.
            alone = _seen(image, threads[image], places, observed, is_child=image not in images)
            evidence_of = [evidence for _, evidence, _ in threads[image]]
            seen[image] = _with_children(alone, image, evidence_of, children[image], seen)
    return {
        image: seen[image]._replace(
            watched_ns=observed.watched_ns,
            unread_python=python.note_on(image, (evidence for _, evidence, _ in threads[image])),
        )
        for image in images
    }


def _seen(image: ProcessImage, threads: Sequence[Placed], places: Places, observed: Observed, is_child: bool) -> Seen:
    if not image.handle.alive():
        return Seen("dead", quiet=not is_child)
    if not threads:  # Its main thread has exited, and the others are idle.
        return Seen("outside", quiet=True)
    evidence = [each for _, each, _ in threads]
    verdict = judge_process([each for _, _, each in threads])
    # The thread whose verdict is the process's comes first. If it is hung, its other hung threads follow.
    first = next(each for each in threads if each[2] is verdict)
    hung = [each for each in threads if each is not first and each[2].state == verdict.state == "hung"]
    began_ns, ended_ns = observed.watched_ns
    calls = tuple(call for each in (first, *hung) if (call := _call(each, places, ended_ns - began_ns)))
    judged = progress.judge(image, evidence, observed.others.get(image, ()), is_child)
    shown = [each for each in threads[1:] if progress.runs_own_code(image, each[1]) or each[2].api]
    return Seen(
        verdict.state,
        None if verdict.api else places.site(first if first in shown else threads[0]),
        calls,
        judged.quiet,
        free_threads(image, evidence),
        WaitsFor.TIMER if judged.naps else None,
        tuple(places.stack(each, "thread" if each in shown else "main", judged.quiet) for each in (threads[0], *shown)),
        tuple(_notes(image, [first, *hung])),
        judged.mark,
        judged.idle_threads,
    )


def _call(thread: Placed, places: Places, wait_ns: int) -> InFlight | None:
    image, evidence, verdict = thread
    if not (api := verdict.api):
        return None
    hung = verdict.state == "hung"
    call = InFlight(
        api.lib,
        api.name,
        wait_ns if hung else None,
        api.category,
        verdict.thread,
        site=places.site(thread),
        polling=is_poll(api),
        looked=True,
    )
    return with_operation(with_arguments(call, image, verdict.look), image, evidence) if hung and verdict.look else call


def _with_children(
    seen: Seen,
    image: ProcessImage,
    evidence: Sequence[Evidence],
    children: Children,
    others: Mapping[ProcessImage, Seen],
) -> Seen:
    """A process that is in no known call may be waiting for its children, and then their progress is its own."""
    seen = seen._replace(thread_stacks=_distinct(seen.thread_stacks))
    if seen.state != "outside" or not evidence or not seen.quiet:
        return seen
    below = [others[each] for each in children.images if each in others]
    seen = seen._replace(waits_for=process_waits_for(image, evidence, [each.waits_for for each in below]))
    if thread_waits_for(evidence[0]) in _SLEEPS or seen.waits_for is WaitsFor.ITSELF:
        return seen
    theirs = [replace(stack, role="child") for each in below for stack in each.thread_stacks]
    named = [stack for stack in theirs if stack.frames and stack.frames[-1].line]
    seen = seen._replace(
        thread_stacks=_distinct([*seen.thread_stacks, *named]),
        mark=zlib.crc32(repr([seen.mark, *sorted(each.mark for each in below)]).encode()),
    )
    moving = [each for each in below if not each.quiet]
    if moving or not children.all_read:
        naps = bool(moving) and all(each.waits_for for each in moving)
        return seen._replace(quiet=False, waits_for=WaitsFor.TIMER if naps else None)
    return seen


def _distinct(stacks: Sequence[ThreadStack]) -> tuple[ThreadStack, ...]:
    return tuple(dict.fromkeys(stacks))[:_MOST_STACKS]


def _notes(image: ProcessImage, threads: Sequence[Placed]) -> Iterator[str]:
    hung = [(evidence, verdict) for _, evidence, verdict in threads if verdict.state == "hung"]
    if any(evidence.moved is None for evidence, _ in hung):
        yield (
            "Some threads could not be watched between looks. They were at the same place each time, "
            "with the same local variables, as a fast loop that counts nothing would be too."
        )
    if any((verdict.return_address or 0) in image.probe_area and not each.own_python for each, verdict in hung):
        yield "A tracer's return probes hide where some calls were made from."
