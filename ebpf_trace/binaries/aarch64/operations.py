"""What an aarch64 instruction does to the integer registers, the flags and memory, as a few simple operations.

The encodings are those of the Arm Architecture Reference Manual, "A64 instruction set encoding". An instruction whose
result does not matter here gives a `Forget` for each register that it may write. Branches are in `instructions`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

Operand = str | int
"""A register, by the name of all its 64 bits, or a constant."""

SP, FLAGS = "sp", "flags"
SCRATCH, INDEXED, _NOWHERE = "scratch", "address", "nowhere"
"""Made-up registers. Two hold values within one instruction, such as an indexed address. The last is never read."""
CONDITIONS = ("e", "ne", "ae", "b", "s", "ns", "o", "no", "a", "be", "ge", "l", "g", "le", "always", "always")
"""By their codes, with x86's names."""


class Move(NamedTuple):
    to: str
    source: Operand
    size: int
    """In bytes, as every size here is."""


class Locate(NamedTuple):
    """Puts an address of the file in a register."""

    to: str
    address: int


class Compute(NamedTuple):
    to: str
    operator: str
    """add, sub, imul, and, or, xor, shl, shr or sar. Or sxt or uxt, which extend the `right` lowest bytes."""
    left: Operand
    right: Operand
    size: int


class Select(NamedTuple):
    to: str
    condition: str
    chosen: Operand
    otherwise: Operand
    size: int


class Load(NamedTuple):
    to: str
    base: str
    offset: int
    size: int
    is_signed: bool = False


class Store(NamedTuple):
    source: Operand | None
    """None if the value is not known."""
    base: str
    offset: int
    size: int


class Compare(NamedTuple):
    """Sets the flags as a subtraction does. If the condition fails, it compares the two constants instead."""

    left: Operand
    right: Operand
    size: int
    condition: str = "always"
    otherwise: tuple[int, int] = (0, 0)


class Forget(NamedTuple):
    to: str


Operation = Move | Locate | Compute | Select | Load | Store | Compare | Forget

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__, "sub": int.__sub__, "imul": int.__mul__, "and": int.__and__, "or": int.__or__,
    "xor": int.__xor__, "shl": int.__lshift__, "shr": int.__rshift__,
}  # fmt: skip
_SHIFTS = ("shl", "shr", "sar")
_LOGIC = ("and", "or", "xor", "and")


def written(operation: Operation) -> str | None:
    """The register that it writes."""
    return None if isinstance(operation, Store | Compare) else operation.to


def computed(operator: str, left: int, right: int, size: int) -> int:
    """The result of a `Compute`, without a sign."""
    left %= 1 << 8 * size
    if operator in ("sxt", "uxt", "sar"):
        bits = 8 * (size if operator == "sar" else right)
        sign = 0 if operator == "uxt" else 1 << bits - 1
        left = ((left % (1 << bits) ^ sign) - sign) >> (right if operator == "sar" else 0)
    else:
        left = _OPERATORS[operator](left, right)
    return left % (1 << 8 * size)


class Word(int):
    """An instruction's 32 bits."""

    def matches(self, mask: int, value: int) -> bool:
        return self & mask == value

    def bits(self, low: int, width: int = 1) -> int:
        return self >> low & (1 << width) - 1

    def signed(self, low: int, width: int) -> int:
        sign = 1 << width - 1
        return (self.bits(low, width) ^ sign) - sign

    def source(self, low: int) -> Operand:
        return 0 if self.bits(low, 5) == 31 else self.register(low)

    def result(self, low: int = 0) -> str:
        return _NOWHERE if self.bits(low, 5) == 31 else self.register(low)

    def register(self, low: int) -> str:
        """For a field in which 31 is the stack pointer. In the others, it is zero."""
        return SP if (number := self.bits(low, 5)) == 31 else f"x{number}"

    @property
    def size(self) -> int:
        return 4 << self.bits(31)


def operations(word: Word, address: int) -> Iterator[Operation]:
    if word.matches(0x1C000000, 0x10000000):
        yield from _with_constant(word, address)
    elif word.matches(0x0E000000, 0x0A000000):
        yield from _with_registers(word)
    elif word.matches(0x0A000000, 0x08000000):
        yield from _with_memory(word, address)
    elif word.matches(0x0E000000, 0x0E000000):
        yield from _floating_point(word)
    elif word.matches(0xFFE00000, 0xD5200000):  # mrs
        yield Forget(word.result())
    elif word.matches(0xFFE0001F, 0xD4000001):  # svc
        yield Forget("x0")
    elif not word.matches(0x1C000000, 0x14000000):  # SVE and SME. Of those, only addvl and addpl can write sp.
        yield Forget(word.register(0) if word.matches(0xFFA0F000, 0x04205000) else word.result())
        yield Forget(FLAGS)


def _with_constant(word: Word, address: int) -> Iterator[Operation]:
    kind, variant, size = word.bits(23, 3), word.bits(29, 2), word.size
    if kind < 2:
        distance = word.signed(5, 19) << 2 | variant
        yield Locate(word.result(), (address & -4096) + (distance << 12) if word.bits(31) else address + distance)
    elif kind == 2:
        yield from _sum(word, word.register(0), word.register(5), word.bits(10, 12) << 12 * word.bits(22))
    elif kind == 4:
        yield from _logic(word, word.register(0), _bit_mask(word))
    elif kind == 5:
        to, shift = word.result(), 16 * word.bits(21, 2)
        value = word.bits(5, 16) << shift
        if variant == 3:  # movk
            yield Compute(to, "and", to, ~(0xFFFF << shift), size)
            yield Compute(to, "or", to, value, size)
        else:
            yield Move(to, value if variant else ~value, size)
    elif kind == 6 and variant in (0, 2):  # sbfm and ubfm
        rotation, top = word.bits(16, 6), word.bits(10, 6)
        if not rotation and top in (7, 15, 31):
            yield Compute(word.result(), "uxt" if variant else "sxt", word.source(5), (top + 1) // 8, size)
        else:
            yield Compute(SCRATCH, "shl", word.source(5), 8 * size - 1 - top, size)
            yield Compute(word.result(), "shr" if variant else "sar", SCRATCH, (rotation - top - 1) % (8 * size), size)
    else:
        yield Forget(word.register(0) if kind == 3 else word.result())


def _bit_mask(word: Word) -> int:
    """A run of ones, rotated within an element that is then repeated."""
    width = 1 << max((word.bits(22) << 6 | word.bits(10, 6) ^ 63).bit_length() - 1, 0)
    ones, rotation = (2 << word.bits(10, 6) % width) - 1, word.bits(16, 6) % width
    element = (ones >> rotation | ones << width - rotation) % (1 << width)
    return sum(element << at for at in range(0, 8 * word.size, width))


def _sum(word: Word, to: str, left: Operand, right: Operand) -> Iterator[Operation]:
    subtracts, size = word.bits(30), word.size
    if word.bits(29):
        to = word.result()
        if not subtracts:
            yield Compute(INDEXED, "sub", 0, right, size)
        yield Compare(left, right if subtracts else INDEXED, size)
    yield Compute(to, "sub" if subtracts else "add", left, right, size)


def _logic(word: Word, to: str, right: Operand) -> Iterator[Operation]:
    variant, left = word.bits(29, 2), word.source(5)
    if variant == 3:
        yield Compute(word.result(), "and", left, right, word.size)
        yield Compare(word.result(), 0, word.size)
    elif variant == 1 and left == 0:
        yield Move(to, right, word.size)
    else:
        yield Compute(to, _LOGIC[variant], left, right, word.size)


def _with_registers(word: Word) -> Iterator[Operation]:
    to, left, right, size = word.result(), word.source(5), word.source(16), word.size
    condition = CONDITIONS[word.bits(12, 4)]
    if word.matches(0x1F200000, 0x0B200000):  # add and sub, extended
        yield from _extended(word, word.bits(10, 3))
        yield from _sum(word, word.register(0), word.register(5), SCRATCH)
    elif word.matches(0x1E000000, 0x0A000000):  # logic, add and sub, shifted
        if amount := word.bits(10, 6):
            shift = word.bits(22, 2)
            yield Compute(SCRATCH, _SHIFTS[shift], right, amount, size) if shift < 3 else Forget(SCRATCH)
            right = SCRATCH
        if word.bits(21):
            yield Compute(SCRATCH, "xor", right, -1, size)
            right = SCRATCH
        yield from _sum(word, to, left, right) if word.bits(24) else _logic(word, to, right)
    elif word.matches(0x3FE00410, 0x3A400000):  # ccmp and ccmn
        yield Compute(SCRATCH, "add" if word.bits(30) else "sub", 0, word.bits(16, 5) if word.bits(11) else right, size)
        yield Compare(left, SCRATCH, size, condition, _giving_flags(word))
    elif word.matches(0x3FE00800, 0x1A800000):  # csel, csinc, csinv and csneg
        if word.bits(30):
            yield Compute(SCRATCH, "xor", right, -1, size)
            right = SCRATCH
        if word.bits(10):
            yield Compute(SCRATCH, "add", right, 1, size)
            right = SCRATCH
        yield Select(to, condition, left, right, size)
    elif word.matches(0x7F000000, 0x1B000000) and word.bits(21, 3) in (0, 1, 5):  # madd, smaddl, umaddl and their subs
        if word.bits(21):
            extend = "uxt" if word.bits(23) else "sxt"
            yield Compute(SCRATCH, extend, left, 4, 8)
            yield Compute(INDEXED, extend, right, 4, 8)
            left, right = SCRATCH, INDEXED
        yield Compute(SCRATCH, "imul", left, right, size)
        yield Compute(to, "sub" if word.bits(15) else "add", word.source(10), SCRATCH, size)
    else:
        yield Forget(to)
        if word.bits(29):
            yield Forget(FLAGS)


def _giving_flags(word: Word) -> tuple[int, int]:
    """Two constants whose comparison gives the flags in a `ccmp`, as far as the conditions on order can tell."""
    is_less, has_carry = word.bits(3) != word.bits(0), word.bits(1)
    return (0, 0) if word.bits(2) else (((0, -1), (1, 0)), ((0, 1), (-1, 0)))[is_less][has_carry]


def _extended(word: Word, shift: int) -> Iterator[Operation]:
    """Puts the third register in SCRATCH."""
    yield Compute(SCRATCH, "sxt" if word.bits(15) else "uxt", word.source(16), 1 << word.bits(13, 2), 8)
    if shift:
        yield Compute(SCRATCH, "shl", SCRATCH, shift, 8)


def _with_memory(word: Word, address: int) -> Iterator[Operation]:
    base, scale, is_vector, loads = word.register(5), word.bits(30, 2), word.bits(26), word.bits(22)
    if word.matches(0x3A000000, 0x28000000):
        yield from _pair(word)
    elif word.matches(0x3B000000, 0x18000000):  # a literal
        if not is_vector and scale < 3:
            yield Locate(INDEXED, address + 4 * word.signed(5, 19))
            yield Load(word.result(), INDEXED, 0, 8 if scale == 1 else 4, scale == 2)
    elif word.matches(0x3F600000, 0x08400000) or word.matches(0x3FFFFC00, 0x38BFC000):  # ldxr, ldar and ldapr
        yield Load(word.result(), base, 0, 1 << scale)
    elif word.matches(0x3FE00000, 0x08800000):  # stlr
        yield Store(word.source(0), base, 0, 1 << scale)
    elif word.matches(0x3F200C00, 0x19000000):  # ldapur and stlur
        yield from _single(word, base, word.signed(12, 9))
    elif word.matches(0x3B000000, 0x39000000):
        yield from _single(word, base, word.bits(10, 12) * _single_size(word))
    elif word.matches(0x3B200000, 0x38000000):
        mode, offset = word.bits(10, 2), word.signed(12, 9)
        yield from _single(word, base, 0 if mode == 1 else offset)
        if mode & 1:
            yield Compute(base, "add", base, offset, 8)
    elif word.matches(0x3B200C00, 0x38200800):
        yield from _extended(word, word.bits(12) * (_single_size(word).bit_length() - 1))
        yield Compute(INDEXED, "add", base, SCRATCH, 8)
        yield from _single(word, INDEXED, 0)
    elif word.matches(0xBE000000, 0x0C000000):  # several vectors
        if not loads:
            yield Store(None, base, 0, 64)
        if word.bits(23):
            yield Forget(base)
    else:  # Atomics, exclusive stores, and what is rarer. Some of them write a pair of registers, or their base.
        yield Store(None, base, 0, 16)
        yield from (Forget(word.result(low)) for low in (0, 10, 16))
        if not word.matches(0x3F200C00, 0x38200000):
            yield from (Forget(base), Forget(f"x{word.bits(16, 5) | 1}"))


def _single_size(word: Word) -> int:
    return 16 if word.bits(26) and word.bits(23) else 1 << word.bits(30, 2)


def _single(word: Word, base: str, offset: int) -> Iterator[Operation]:
    size, variant = _single_size(word), word.bits(22, 2)
    if word.bits(26):
        yield Load(_NOWHERE, base, offset, size) if variant & 1 else Store(None, base, offset, size)
    elif not variant:
        yield Store(word.source(0), base, offset, size)
    elif variant == 1 or size < 8:  # The other is a prefetch.
        yield Load(word.result(), base, offset, size, variant > 1)


def _pair(word: Word) -> Iterator[Operation]:
    base, mode, is_vector, scale = word.register(5), word.bits(23, 2), word.bits(26), word.bits(30, 2)
    size = 4 << (scale if is_vector else scale >> 1)
    offset = word.signed(15, 7) * size
    first = 0 if mode == 1 else offset
    halves = [(0, first), (10, first + size)]
    for low, at in halves[::-1] if word.result() == base else halves:
        if word.bits(22):
            yield Load(_NOWHERE if is_vector else word.result(low), base, at, size, scale == 1)
        else:
            yield Store(None if is_vector else word.source(low), base, at, size)
    if mode & 1:
        yield Compute(base, "add", base, offset, 8)


def _floating_point(word: Word) -> Iterator[Operation]:
    converts = word.matches(0x5F20FC00, 0x1E200000) or word.matches(0x5F200000, 0x1E000000)
    if (converts and word.bits(16, 3) not in (2, 3, 7)) or word.matches(0xBFE0EC00, 0x0E002C00):  # or smov and umov
        yield Forget(word.result())
    if word.matches(0x5F203C00, 0x1E202000) or word.matches(0x5F200C00, 0x1E200400):  # fcmp and fccmp
        yield Forget(FLAGS)
