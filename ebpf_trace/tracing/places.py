"""From a process's addresses to places in its source."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ebpf_trace.binaries.dwarf.lines import locate
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import Location
from ebpf_trace.tracing.files import File
from ebpf_trace.tracing.member import Member

_READERS_AT_ONCE = 4
Wanted = tuple[Member, int, bool]
"""An address, and whether it is an instruction's own rather than a return address."""


def resolve(wanted: Iterable[Wanted]) -> None:
    """Fills in each member's `places`. A file is read once for all the processes of one user."""
    pending = []
    batches: dict[tuple[File, int, bool], dict[int, Member]] = defaultdict(dict)
    for member, address, exact in wanted:
        if (address, exact) in member.places:
            continue
        mapping = member.mapping_at(address)
        member.callers[address] = file = member.mapped[mapping] if mapping else None
        offset = address - mapping.start + mapping.offset if mapping else address
        member.places[address, exact] = Location(mapping.path if mapping else None, offset)
        if file:
            uid = member.identity.uid or 0
            pending.append((member, address, file, (uid, offset, exact)))
            if (uid, offset, exact) not in file.locations:
                batches[file, uid, exact][offset] = member
    if batches:
        with ThreadPoolExecutor(_READERS_AT_ONCE) as readers:
            list(readers.map(_read, batches, batches.values()))
    for member, address, file, key in pending:
        member.places[address, key[2]] = file.locations[key]


def _read(key: tuple[File, int, bool], askers: dict[int, Member]) -> None:
    file, uid, exact = key
    member = next(iter(askers.values()))
    try:
        root = member.target.root()
    except (Gone, Unreadable):
        root = "/"
    found = locate(file.fd, file.path, list(askers), uid, member.gid, root, exact=exact)
    file.locations |= {(uid, offset, exact): location for offset, location in zip(askers, found, strict=True)}
