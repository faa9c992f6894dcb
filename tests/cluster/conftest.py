from contextlib import ExitStack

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
