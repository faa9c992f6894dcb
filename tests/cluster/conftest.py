import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import harness
from tests.cluster import nodes


@pytest.fixture
def node():
    with nodes.node() as prefix:
        yield prefix


@pytest.fixture
def start(node, build):
    """Starts barriers_on_request.c on the node, and has it load its library."""

    def start(job=None, uid=0, load=True, inside=()):
        line = (*node, *inside, *nodes.as_user(uid), build("barriers_on_request.c"))
        process = stack.enter_context(harness.running(*line, env={"SLURM_JOB_ID": job or ""}))
        nodes.tell(process, "load" if load else 0)
        return process

    with ExitStack() as stack:
        yield start


@pytest.fixture
def public():
    """A folder that other users can enter, as they cannot pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
