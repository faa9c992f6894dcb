"""Says where the MPI library and the launcher's variables disagree about a process's rank."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from ebpf_trace.analysis import words
from ebpf_trace.profile.model import Finding, Process


def singletons(processes: Iterable[Process]) -> Iterator[Finding]:
    """One finding for each launch whose processes never joined up. Each of those processes is a job of its own."""
    launches: dict[Hashable, list[Process]] = defaultdict(list)
    for process in filter(_is_singleton, processes):
        launches[process.job, process.uid, process.launch, process.launcher_world_size].append(process)
    for alone in launches.values():
        started, seen = alone[0].launcher_world_size, len({process.launcher_rank for process in alone})
        ranks = f"{started:,} ranks" if started else "several ranks"
        which = "each" if seen == started else "the one that was seen" if seen == 1 else f"each of the {seen:,} seen"
        text = (
            f"The launcher started {ranks} of {alone[0].comm}, but {which} is rank 0 of a world of 1, so they cannot "
            "communicate. The launcher and the program's MPI library probably do not match"
        )
        yield words.finding("singletons", text, (), False, seen=seen, **({"started": started} if started else {}))


def notes_on_ranks(processes: Iterable[Process]) -> Iterator[str]:
    """The note on any disagreement that the finding `singletons` does not cover."""
    differing = [each for each in processes if each.launcher_rank is not None and not _is_singleton(each)]
    if differing:
        first, others = differing[0], len(differing) - 1
        of_size = f" of {first.launcher_world_size}" if first.launcher_world_size else ""
        more = f" They disagree for {others:,} more {'process' if others == 1 else 'processes'}." if others else ""
        yield (
            f"PID {first.pid} is rank {first.rank} of {first.world_size} to its MPI library, but rank "
            f"{first.launcher_rank}{of_size} by its launcher's variables.{more} The library's ranks are shown."
        )


def _is_singleton(process: Process) -> bool:
    return process.world_size == 1 and process.launcher_rank is not None
