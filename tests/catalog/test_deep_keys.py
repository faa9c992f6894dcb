"""A dotted key with thousands of parts would keep tomllib busy for minutes, so it is refused before parsing."""

import pytest

from ebpf_trace.catalog.parse import parse_library
from ebpf_trace.errors import UsageError


@pytest.mark.parametrize("part", [".a", ' . "a\\".b"', ".'a'"])
@pytest.mark.parametrize("line", ["a{} = 1", "[a{}]", "x = {{ a{} = 1 }}"])
def test_a_dotted_key_of_400_kb_is_refused(line, part):
    text = 'files = "store"\n' + line.format(part * (400_000 // len(part)))
    with pytest.raises(UsageError, match=r"own\.toml, line 2: a dotted key has more than 32 parts"):
        parse_library(text, "own.toml", own=True)


def test_many_names_with_dots_on_one_line_are_no_key():
    names = [f"f{number}.part.0" for number in range(100)]
    library = parse_library(f'files = "store"\nfunctions = {names}', "own.toml", own=True)
    assert list(library.functions.patterns) == names
