"""Shortens the names of C++ functions, for people to read."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

UNNAMED_REGION = "unnamed at "
"""Starts the name of a region that is known only by its call site."""

_BINDING = re.compile(r".*/(?:site|dist)-packages/([^/]+).*|.*/(?:libffi[-.]|_ctypes\.|(?:lib)?python3)[^/]*")
_LONGEST = 100
_OPERATOR = r"\boperator ?(?:\(\)|\[\]|<=>|<<=?|>>=?|->\*?|[<>]=?|new|delete)"
_TOKEN = re.compile(rf"\(anonymous namespace\)::|\[abi:\w+\]| \[clone [^\]]*\]|{_OPERATOR}|[<>(){{}}]|.", re.DOTALL)
_QUALIFIERS = re.compile(r"( const| volatile| &&?)+(?=::|$)")
_RETURN_TYPE = re.compile(r"^(?:(?!\boperator\b).)* (?=[\w~])")


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """Drops the return type, the parameters and the template arguments: `ns::Pair::compute`. Other names stay."""
    if ("::" not in name and not name.endswith((")", "]"))) or (name.startswith("(") and "::" not in name):
        return name
    kept, depth = [], 0
    for token in _TOKEN.findall(name):
        if token in ("<", "("):
            depth += 1
        elif token in (">", ")"):
            depth = max(depth - 1, 0)
        elif not depth and not token.startswith(("(anon", "[abi:", " [clone")):
            kept.append(token)
    short = _RETURN_TYPE.sub("", _QUALIFIERS.sub("", "".join(kept))).strip() or name
    return short if len(short) <= _LONGEST else "…" + short[1 - _LONGEST :]


@lru_cache(maxsize=4096)
def binding_in(path: str) -> str | None:
    """For a file of machine code that Python calls a library through, such as mpi4py's, the name of its package."""
    found = _BINDING.fullmatch(path)
    return found and (found[1] or "Python")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """The short form of each name in a table. Names that would then look alike, such as overloads, stay whole."""
    shorts = {name: short_name(name) for name in names}
    uses = Counter(shorts.values())
    return {name: short if uses[short] == 1 else name for name, short in shorts.items()}
