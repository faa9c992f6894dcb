"""Where the tests find their programs, the lines marked in them, and the system's files."""

import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
SYSTEM_PYTHON = "/usr/bin/python3"


def system_library(soname):
    """The real file of an installed library. It does not exist if the library is not installed."""
    return Path(subprocess.check_output(["gcc", f"-print-file-name={soname}"], text=True).strip()).resolve()


def marked(source, mark):
    """Such as "hang.c:17", for the line of that program with the comment "@mark"."""
    lines = (PROGRAMS / source).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if f"@{mark}" in line.split()]
    return f"{source}:{number}"
