"""Libraries that only Debian 13 has, unpacked once under .tools/ and never installed.

`python -m tests.debian13 PACKAGE...` fetches them beforehand, so that no download counts against a test's time limit.
"""

import sys

import pytest

from tests.qemu.packages import Archive, Unavailable, output_of


def unpacked(package):
    """The folder with a package's files. The test is skipped if it cannot be had."""
    try:
        return Archive("trixie", output_of("dpkg", "--print-architecture").strip()).unpack(package)
    except (OSError, Unavailable) as error:
        pytest.skip(f"cannot fetch {package} from Debian 13: {error}")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        try:
            unpacked(each)
        except pytest.skip.Exception as reason:
            print(f"{reason}\nThe tests that need it will be skipped.", file=sys.stderr)
