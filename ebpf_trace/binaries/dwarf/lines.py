"""From offsets in a mapped file to functions and source lines."""

from collections.abc import Sequence

from ebpf_trace.binaries import confined
from ebpf_trace.profile.model import Location
from ebpf_trace.text import printable

_LONGEST_NAME = 1024
_MOST_INLINED = 32


def locate(
    fd: int,
    path: str,
    offsets: Sequence[int],
    uid: int,
    gid: int,
    root: str,
    *,
    exact: bool = False,
    limit_s: float = 5.0,
) -> list[Location]:
    """A Location for each offset in the file, as precise as the file allows within the time limit.

    The offsets are return addresses, which stand for the call before them, unless `exact`. Separate debug files are
    looked for with the rights of `uid` and `gid`, under `root`: the directory that `path` starts from.
    """
    if not offsets:
        return []
    request = {"fd": fd, "path": path, "offsets": list(offsets), "exact": exact}
    places = confined.ask("ebpf_trace.binaries.dwarf.debuginfo", request, [fd], uid, gid, root, limit_s)
    places += [None] * (len(offsets) - len(places))
    return [location(path, offset, place) for offset, place in zip(offsets, places, strict=False)]


def name_frames(
    files: Sequence[tuple[int, str, Sequence[int], bool]], uid: int, gid: int, root: str, limit_s: float = 5.0
) -> list[list[tuple[str, str, int]]]:
    """For each offset in each file, the functions there, outermost first, each with a source file and a line.

    A file is its descriptor, its path, offsets of instructions, and whether lines and inlined functions are wanted. The
    answer ends early if the time runs out.
    """
    fds = [fd for fd, _, _, _ in files]
    answers = confined.ask("ebpf_trace.binaries.dwarf.inlined", {"files": files}, fds, uid, gid, root, limit_s)
    return [list(map(_frame, frames[:_MOST_INLINED])) if isinstance(frames, list) else [] for frames in answers]


def _frame(answer: object) -> tuple[str, str, int]:
    match answer:
        case [str(function), str(file), int(line)] if 0 <= line < 1 << 32:
            return _tame(function), _tame(file), line
    return "", "", 0


def location(path: str, offset: int, place: object) -> Location:
    """Turn a confined child's answer into a Location. The child is not trusted, so malformed parts are dropped."""
    function = file = line = None
    match place:
        case [str(name), int(into), _, _]:
            function, offset = _tame(name), into
    match place:
        case [_, _, str(name), int(number)]:
            file, line = _tame(name), number
    return Location(printable(path), offset, function, file, line)


def _tame(name: str) -> str:
    return printable(name[:_LONGEST_NAME])
