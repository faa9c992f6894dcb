import shutil
from pathlib import Path

import pytest

from tests.paths import system_library


@pytest.fixture
def gomp(public):
    """A copy of libgomp that only this test's processes map."""
    (public / "lib").mkdir(mode=0o755)
    return Path(shutil.copy(system_library("libgomp.so.1"), public / "lib/libgomp.so.1"))


@pytest.fixture
def env(gomp):
    return {"LD_LIBRARY_PATH": str(gomp.parent)}


@pytest.fixture
def on_cue(build):
    return build("on_cue.c", "-pthread")


@pytest.fixture
def omp_at_once(build):
    return build("omp_at_once.c", "-fopenmp")


@pytest.fixture
def dlopen_then_call(build):
    return build("dlopen_then_call.c", "-pthread")
