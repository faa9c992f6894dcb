"""The profile as a JSON file. docs/profile-format.md describes format 1."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.codec import Mismatch, decoder, encoder
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.text import printable

FORMAT = 1
MAX_FILE_BYTES = 512 << 20
SCHEMES = {"latency": asdict(LATENCY), "size": asdict(SIZE)}

_LAST_SECOND = 2**35
"""Later than any run, and early enough for every date function."""


class BadProfile(TraceError):
    """A file is not a profile that this version can read."""


def to_json(profile: Profile) -> str:
    return "".join(json_pieces(profile))


def json_pieces(profile: Profile) -> Iterator[str]:
    """The file's text: a line for each top-level key, then a line for each process."""
    head = {"format": FORMAT, **encoder(Profile)(replace(profile, processes=()))}
    del head["processes"]
    head.update(
        start_time=profile.start_time or None,
        end_time=profile.end_time or None,
        coverage=coverage(profile),
        schemes=SCHEMES,
    )
    yield "{" + "".join(f'"{key}": {json.dumps(value)},\n ' for key, value in head.items()) + '"processes": ['
    encode = encoder(Process)
    for index, process in enumerate(profile.processes):
        yield (",\n  " if index else "\n  ") + json.dumps(encode(process), separators=(",", ":"), check_circular=False)
    yield "\n ]}\n"


def read(path: str | os.PathLike[str]) -> Profile:
    name = printable(os.fspath(path))
    return from_json(_read_text(path, name), name)


def _read_text(path: str | os.PathLike[str], name: str) -> str:
    too_big = BadProfile(
        f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for one profile.",
        "Give the files of the single nodes instead.",
    )
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise too_big
            # A pipe or a device states no size, so look at how it starts before reading on.
            data = bytearray(file.read(4096))
            encoding = json.detect_encoding(data)
            _check_start(bytes(data), encoding, name)
            while piece := file.read(1 << 20):
                data += piece
                if len(data) > MAX_FILE_BYTES:
                    raise too_big
        return data.decode(encoding)
    except OSError as error:
        raise TraceError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise BadProfile(f"{name} is damaged: byte {error.start:,} is not valid {error.encoding.upper()}.") from None


def _check_start(start: bytes, encoding: str, name: str) -> None:
    if start.startswith(b"\x1f\x8b"):
        raise BadProfile(f"{name} is compressed.", "Unpack it with gunzip.")
    if start.decode(encoding, "replace").lstrip()[:1] not in ("{", ""):
        raise _foreign(name, "it is not a JSON object")


def _foreign(name: str, why: str) -> BadProfile:
    return BadProfile(f"{name} is not an ebpf-trace profile: {why}.", "Give a file that ebpf-trace -o wrote.")


def from_json(text: str, name: str = "The profile") -> Profile:
    document = _parse(text, name)
    _check_format(document, name)
    if not document.get("run_id"):
        document["run_id"] = _content_id(document)
    try:
        profile: Profile = decoder(Profile)(document)
    except Mismatch as mismatch:
        raise BadProfile(f"{name} is damaged: {mismatch.path.lstrip('.')} {mismatch.problem}.") from None
    if not 0 <= profile.start_time <= profile.end_time + 86_400 < _LAST_SECOND:
        raise BadProfile(f"{name} is damaged: start_time and end_time are not the start and the end of a run.")
    return replace(profile, processes=tuple(map(_with_libs_in_flight, profile.processes)))


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise BadProfile(f"{name} is empty.", "Was the run that writes it still going on, or killed?") from None
        if not text[-4096:].rstrip().endswith("}") or error.pos >= len(text.rstrip()):
            raise BadProfile(f"{name} is damaged: it is cut short at line {error.lineno}.", "Copy it again.") from None
        raise BadProfile(f"{name} is damaged: invalid JSON at line {error.lineno}, column {error.colno}.") from None
    except RecursionError:
        raise _foreign(name, "it is nested too deeply") from None
    except ValueError:
        raise _foreign(name, "it holds a number with thousands of digits") from None


def _check_format(document: Any, name: str) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(name, 'it has no "format" number')
    if version > FORMAT:
        raise BadProfile(
            f"{name} has format {str(version)[:20]}, which is newer than format {FORMAT} of this ebpf-trace.",
            "Upgrade ebpf-trace to read it.",
        )
    if document.get("processes") is None:
        raise _foreign(name, 'it has no "processes"')
    schemes = document.get("schemes") or {}
    if not isinstance(schemes, dict) or any(schemes.get(key, known) != known for key, known in SCHEMES.items()):
        raise BadProfile(f"{name} is damaged: its bucket schemes are not those of format {FORMAT}.")


def _content_id(document: Any) -> str:
    """Stands in for a missing run ID, so that a copy of the file is still known as the same run."""
    import hashlib  # It loads OpenSSL, which the tracer has no use for.

    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]


def _with_libs_in_flight(process: Process) -> Process:
    """A minimal file names no library for a call in flight. The rows or the name's prefix tell."""
    if all(call.lib for call in process.in_flight):
        return process
    libs = {row.name: row.lib for row in process.functions}
    prefixes = {"MPI_": "mpi", "shmem_": "shmem", "GOMP_": "omp", "omp_": "omp", "cuda": "cudart", "cu": "cuda"}

    def lib_of(name: str) -> str:
        return libs.get(name) or next((lib for prefix, lib in prefixes.items() if name.startswith(prefix)), "other")

    calls = tuple(replace(call, lib=call.lib or lib_of(call.name)) for call in process.in_flight)
    return replace(process, in_flight=calls)
