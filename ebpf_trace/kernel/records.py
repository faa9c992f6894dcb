"""The records and constants of probes/records.h and the readers' headers, as ctypes."""

import ctypes
import re
from types import SimpleNamespace
from typing import Any

from ebpf_trace import PROBES

_INTEGERS: dict[str, Any] = {
    f"{sign}{bits}": getattr(ctypes, f"c_{prefix}int{bits}")
    for sign, prefix in (("u", "u"), ("s", ""))
    for bits in (8, 16, 32, 64)
}
_DECLARATION = re.compile(r"#define (\w+) (-?\d\w*) *$|^enum[ \w]*\{(.*?)\};|^struct (\w+) \{(.*?)\};", re.M | re.S)
_FIELD = re.compile(r"(?:struct )?(\w+) (\w+)(?:\[(\w+)\])?")


def parse(header: str) -> tuple[dict[str, int], dict[str, Any]]:
    """A header's constants and structures, by name."""
    constants: dict[str, int] = {}
    structures: dict[str, Any] = {}

    def number(text: str) -> int:
        return constants[text] if text in constants else int(text, 0)

    def field(text: str) -> tuple[str, Any]:
        match = _FIELD.fullmatch(text)
        if not match:
            raise ValueError(f"cannot read the field {text!r}")
        kind = _INTEGERS.get(match[1]) or structures[match[1]]
        return match[2], kind * number(match[3]) if match[3] else kind

    for name, value, members, structure, fields in _DECLARATION.findall(re.sub(r"/\*.*?\*/", "", header, flags=re.S)):
        if name:
            constants[name] = number(value)
        elif structure:
            layout = [field(text.strip()) for text in fields.split(";")[:-1]]
            structures[structure] = type(structure, (ctypes.Structure,), {"_fields_": layout})
        else:
            following = 0
            for member, given in re.findall(r"(\w+)(?: = (-?\w+))?", members):
                constants[member] = number(given) if given else following
                following = constants[member] + 1
    return constants, structures


HEADERS = [PROBES / "records.h", *sorted(path for path in PROBES.glob("readers/*.h") if path.name != "common.h")]
CONSTANTS, STRUCTURES = parse("\n".join(path.read_text() for path in HEADERS))

C = SimpleNamespace(**CONSTANTS)
"""The constants: `C.MAX_DEPTH`."""

Record = SimpleNamespace(**STRUCTURES)
"""The structures: `Record.frame`."""
