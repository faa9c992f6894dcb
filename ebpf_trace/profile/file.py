"""The profile as a JSON file. docs/profile-format.md describes format 1."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import msgspec

from ebpf_trace.catalog.roles import library_by_prefix
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.codec import as_dict, decode, encode
from ebpf_trace.profile.columns import columns_of
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.text import printable

FORMAT = 1
MAX_FILE_BYTES = 512 << 20
SCHEMES = {"latency": asdict(LATENCY), "size": asdict(SIZE)}

_MAX_DIGITS = 40
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_HEAD_KEYS = ("format", "schemes", *(column.name for column in columns_of(Profile) if column.name != "processes"))
# `processes` may be any JSON value here, so that a file of a newer format is reported as newer, not as damaged.
_ANY_PROCESSES = list[msgspec.Raw] | dict[str, msgspec.Raw] | str | float | bool | None
_Pieces = msgspec.defstruct(
    "_Pieces",
    [*((key, msgspec.Raw, msgspec.UNSET) for key in _HEAD_KEYS), ("processes", _ANY_PROCESSES, msgspec.UNSET)],
)


class BadProfile(TraceError):
    """A file is not a profile that this version can read."""


def to_json(profile: Profile) -> str:
    return "".join(json_pieces(profile))


def json_pieces(profile: Profile) -> Iterator[str]:
    """The file's text: a line for each top-level key, then a line for each process."""
    head = {"format": FORMAT, **as_dict(profile), "coverage": coverage(profile), "schemes": SCHEMES}
    head.update(start_time=profile.start_time or None, end_time=profile.end_time or None)
    del head["processes"]
    yield "{" + "".join(f'"{key}": {encode(value)},\n ' for key, value in head.items()) + '"processes": ['
    for index, process in enumerate(profile.processes):
        yield (",\n  " if index else "\n  ") + encode(as_dict(process))
    yield "\n ]}\n"


def read(path: str | os.PathLike[str]) -> Profile:
    name = printable(os.fspath(path))
    return from_json(_read_text(path, name), name)


def _read_text(path: str | os.PathLike[str], name: str) -> str:
    too_big = BadProfile(
        f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for one profile",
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
        raise TraceError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BadProfile(f"{name} is damaged: byte {error.start:,} is not valid {error.encoding.upper()}") from None


def _check_start(start: bytes, encoding: str, name: str) -> None:
    if start.startswith(b"\x1f\x8b"):
        raise BadProfile(f"{name} is compressed", "Unpack it with gunzip.")
    if start.decode(encoding, "replace").lstrip()[:1] not in ("{", ""):
        raise _foreign(name, "it is not a JSON object")


def _foreign(name: str, why: str) -> BadProfile:
    return BadProfile(f"{name} is not an ebpf-trace profile: {why}", "Give a file that ebpf-trace -o wrote.")


def from_json(text: str, name: str = "the profile") -> Profile:
    keys = _parse(text, name)
    where = ""
    try:
        _check_format(keys, name)
        entries = keys.pop("processes")
        if not isinstance(entries, list):
            raise BadProfile(f"{name} is damaged at processes: expected array")
        profile = decode(Profile, msgspec.json.encode(keys))
        processes = []
        for index, entry in enumerate(entries):
            where = f"processes[{index}]"
            _check_magnitudes(bytes(entry), name)
            processes.append(_with_libs_in_flight(decode(Process, entry)))
        _check_magnitudes(msgspec.json.encode(keys), name)
    except msgspec.DecodeError as error:
        problem, _, path = printable(str(error)).replace("`", "").partition(" - at $")
        place = (where + path).lstrip(".") or "the top level"
        raise BadProfile(f"{name} is damaged at {place}: {problem[0].lower()}{problem[1:]}") from None
    profile = replace(profile, processes=tuple(processes))
    return profile if profile.run_id else replace(profile, run_id=_content_id(profile))


def _parse(text: str, name: str) -> dict[str, Any]:
    """Checks the whole file's syntax, and cuts it into the text of each top-level key and of each process."""
    try:
        pieces = msgspec.structs.asdict(msgspec.json.decode(text, type=_Pieces))
        return {key: piece for key, piece in pieces.items() if piece is not msgspec.UNSET}
    except msgspec.ValidationError:
        raise _foreign(name, "it is not a JSON object") from None
    except RecursionError:
        raise _foreign(name, "it is nested too deeply") from None
    except msgspec.DecodeError as error:
        if not text.strip():
            raise BadProfile(f"{name} is empty", "Was the run that writes it still going on, or killed?") from None
        if malformed := re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error)):
            line = text.encode()[: int(malformed[2])].count(b"\n") + 1
            raise BadProfile(f"{name} is damaged at line {line}: invalid JSON ({malformed[1]})") from None
        raise BadProfile(f"{name} is damaged: it is cut short", "Copy it again.") from None


def _check_format(keys: Mapping[str, Any], name: str) -> None:
    number = re.fullmatch(rb"([1-9]\d{0,8})(\.0)?", keys.get("format", b""))
    if not number:
        raise _foreign(name, 'it has no "format" number')
    if int(number[1]) > FORMAT:
        raise BadProfile(
            f"{name} has format {int(number[1])}, which is newer than format {FORMAT} of this ebpf-trace",
            "Upgrade ebpf-trace to read it.",
        )
    if "processes" not in keys:
        raise _foreign(name, 'it has no "processes"')
    schemes = msgspec.json.decode(keys.get("schemes", b"{}"))
    if not isinstance(schemes, dict) or any(schemes.get(key, known) != known for key, known in SCHEMES.items()):
        raise BadProfile(f"{name} is damaged: its bucket schemes are not those of format {FORMAT}")


def _check_magnitudes(data: bytes, name: str) -> None:
    """Refuses numbers that could overflow a float. msgspec cannot: counters may pass 64 bits, and its bounds do not."""

    def check(digits: str) -> None:
        if len(digits) > _MAX_DIGITS:
            raise BadProfile(f"{name} is damaged: it holds a number of more than {_MAX_DIGITS} digits")

    if b"0" * _MAX_DIGITS in data.translate(_DIGITS_TO_ZERO):
        json.loads(data, parse_int=check)


def _content_id(profile: Profile) -> str:
    """A run ID for a file that has none. It depends on the values alone, so a reformatted copy is the same run."""
    import hashlib  # Imported late because it loads OpenSSL, which the tracer does not need.

    return hashlib.sha256(msgspec.json.encode(profile, order="sorted")).hexdigest()[:16]


def _with_libs_in_flight(process: Process) -> Process:
    """A hand-written file may name no library for a call in flight. Takes it from a row, or from the name's prefix."""
    if all(call.lib for call in process.in_flight):
        return process
    libs = {row.name: row.lib for row in process.functions}
    calls = tuple(
        replace(call, lib=call.lib or libs.get(call.name) or library_by_prefix(call.name) or "other")
        for call in process.in_flight
    )
    return replace(process, in_flight=calls)
