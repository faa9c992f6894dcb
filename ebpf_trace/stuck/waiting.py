"""Says what a quiet process waits for, when it is in no known call."""

from collections.abc import Mapping, Sequence

from ebpf_trace.catalog.roles import GPU, Role, with_role
from ebpf_trace.linux import procfs
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.profile.waits import FOR_OTHERS, FOR_USERS, IDLE, WaitsFor
from ebpf_trace.stuck.libraries import mapped_apis
from ebpf_trace.stuck.system_calls import LONG_SLEEP_S, Wait, inner_ids, wait_of
from ebpf_trace.stuck.verdict import Evidence


def thread_waits_for(evidence: Evidence) -> WaitsFor | None:
    wait = evidence.wait
    if evidence.only_waits or not wait:
        return evidence.only_waits
    ends_soon = wait.kind is WaitsFor.LOCK and wait.limit_s is not None and wait.limit_s < LONG_SLEEP_S
    return WaitsFor.TIMER if ends_soon and not evidence.retries else wait.kind


def is_deadlocked(image: ProcessImage, main: Evidence) -> bool:
    """Whether the mutexes and joins that the main thread waits for lead into a cycle."""
    wait, walked = main.wait, {main.thread}
    ours = inner_ids(image.handle.pid) if wait and wait.holder else {}
    while wait and _is_hopeless(wait) and (holder := ours.get(wait.holder or 0)):
        if holder in walked:
            return True
        walked.add(holder)
        wait = wait_of(image, holder)
    return False


def process_waits_for(
    image: ProcessImage, evidence: Sequence[Evidence], children: Sequence[WaitsFor | None]
) -> WaitsFor | None:
    """What its main thread waits for. But if that may come from a thread or a child that is idle, it is idle too."""
    main, kind = evidence[0], thread_waits_for(evidence[0])
    if any(each.holds_up_team and thread_waits_for(each) is not WaitsFor.INPUT for each in evidence):
        return WaitsFor.TEAM
    if kind in (WaitsFor.LOCK, WaitsFor.FLAG):
        waits = {thread: wait_of(image, thread) for thread in procfs.threads(image.handle.pid)}
        if kind is WaitsFor.LOCK and (all(map(_is_hopeless, waits.values())) or is_deadlocked(image, main)):
            return WaitsFor.ITSELF
        kind = _idle_thread(image, evidence[1:], waits) or kind
    if kind is WaitsFor.CHILD and children and not main.python:  # A shell, or a wrapper such as `timeout`.
        return next((each for each in children if each not in FOR_OTHERS), children[0])
    if kind in FOR_OTHERS:
        return next((each for each in children if each in (WaitsFor.TIMER, WaitsFor.INPUT)), kind)
    return kind


def _is_hopeless(wait: Wait | None) -> bool:
    return wait is not None and wait.is_private and wait.limit_s is None


def _idle_thread(image: ProcessImage, others: Sequence[Evidence], waits: Mapping[int, Wait | None]) -> WaitsFor | None:
    """Libraries for ranks and GPUs have event loops of their own. Any other process that has one is a server."""
    for each in others:
        if (kind := thread_waits_for(each)) in (FOR_USERS if each.python and not each.own_python else IDLE):
            return kind
    if any(mapped_apis(image, with_role(Role.RANKS, *GPU))):
        return None
    return next((wait.kind for wait in waits.values() if wait and wait.kind in FOR_USERS), None)
