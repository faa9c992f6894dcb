"""Finds where some processes are, and whether they move on. `stuck` and the tracer both look with it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.process import activity
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.symbolize import Address, Symbolizer
from ebpf_trace.profile.model import InFlight, Location
from ebpf_trace.stuck import progress
from ebpf_trace.stuck.observe import observe
from ebpf_trace.stuck.other_threads import free_threads
from ebpf_trace.stuck.polling import is_poll
from ebpf_trace.stuck.recover import with_arguments
from ebpf_trace.stuck.verdict import Evidence, Verdict, judge_process, judge_thread

_Address = tuple[ProcessImage, int | None]

_NAMING_S = 1.5


class Seen(NamedTuple):
    """What an inspection found of one process. The fields are those of a `Process`."""

    state: str
    site: Location | None = None
    in_flight: tuple[InFlight, ...] = ()
    quiet: bool = False
    """No thread was seen to make progress."""
    free_threads: int = 0
    notes: tuple[str, ...] = ()
    mark: int = 0
    """This field and the next are those of `progress.Judged`."""
    idle_threads: tuple[int, ...] = ()
    watched_ns: tuple[int, int] = (0, 0)
    """The span of the monotonic clock that this holds for."""


def inspect(images: Sequence[ProcessImage], wait_s: float) -> dict[ProcessImage, Seen]:
    """Watches the processes for `wait_s`."""
    evidence = defaultdict(list)
    before = {image: activity.clocks(image.handle.pid) for image in images}
    observed, began_ns = observe(images, wait_s)
    after = {image: activity.clocks(image.handle.pid) for image in images}
    for thread, found in observed.items():
        evidence[thread.image].append(found)
    verdicts = {image: _verdicts(found) for image, found in evidence.items()}
    sites = _locate((image, address) for image, each in verdicts.items() for address in map(_site_address, each))
    wait_ns, seen = round(wait_s * 1e9), {}
    for image in images:
        seen[image] = _seen(image, evidence[image], verdicts.get(image, ()), sites, wait_ns)
        if image in verdicts and seen[image].state != "dead":
            judged = progress.judge(image, evidence[image], before[image], after[image])
            seen[image] = seen[image]._replace(**judged._asdict())
    return {image: each._replace(watched_ns=(began_ns, began_ns + wait_ns)) for image, each in seen.items()}


def _seen(
    image: ProcessImage,
    evidence: Sequence[Evidence],
    verdicts: Sequence[Verdict],
    sites: Mapping[_Address, Location],
    wait_ns: int,
) -> Seen:
    if not image.handle.alive():
        return Seen("dead", quiet=True)
    if not verdicts:  # Its main thread has exited, and the others are idle.
        return Seen("outside", quiet=True)
    calls = []
    for verdict in verdicts:
        if api := verdict.api:
            hung, site = verdict.state == "hung", sites.get((image, _site_address(verdict)))
            call = InFlight(
                api.lib,
                api.name,
                wait_ns if hung else None,
                api.category,
                verdict.thread,
                site=site,
                polling=is_poll(api),
                looked=True,
            )
            calls.append(with_arguments(call, image, verdict.look) if hung and verdict.look else call)
    first = verdicts[0]
    site = None if first.api else sites.get((image, _site_address(first)))
    notes = tuple(_notes(image, evidence, verdicts))
    return Seen(first.state, site, tuple(calls), free_threads=free_threads(image, evidence), notes=notes)


def _verdicts(evidence: Sequence[Evidence]) -> list[Verdict]:
    """The verdict on the process comes first. If it is hung, those on its other hung threads follow."""
    verdicts = [judge_thread(each) for each in evidence]
    first = judge_process(verdicts)
    return [first, *(each for each in verdicts if each is not first and each.state == first.state == "hung")]


def _site_address(verdict: Verdict) -> int | None:
    """An address just past an instruction of the user's line, as a return address is."""
    if verdict.api or not verdict.look or not verdict.look.own:
        return verdict.return_address
    return verdict.look.own[0].inside + 1


def _locate(addresses: Iterable[_Address]) -> dict[_Address, Location]:
    """Finds each return address's source line."""
    wanted = {
        (image, address): Address(image.handle, image.handle.uid, image.handle.gid, code, address, exact=False)
        for image, address in addresses
        if address and (code := image.address_space.at(address - 1)) and code.file
    }
    return dict(zip(wanted, Symbolizer(_NAMING_S).locate(list(wanted.values())), strict=True))


def _notes(image: ProcessImage, evidence: Sequence[Evidence], verdicts: Sequence[Verdict]) -> Iterator[str]:
    hung = [each for each in verdicts if each.state == "hung"]
    unwatched = {each.thread for each in evidence if each.moved is None}
    if any(verdict.thread in unwatched for verdict in hung):
        yield (
            "Some threads could not be watched between looks. They were at the same place each time, "
            "with the same local variables, as a fast loop that counts nothing would be too."
        )
    if any((verdict.return_address or 0) in image.probe_area for verdict in hung):
        yield "A tracer's return probes hide where some calls were made from."
