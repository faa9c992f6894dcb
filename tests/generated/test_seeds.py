"""Generated programs run the same traced and untraced, and every row is exact and right, or marked.

`make soak` runs many more seeds.
"""

import pytest

from tests.generated.runs import Case, Workshop

pytestmark = pytest.mark.kernel

_STANDARD_SEEDS = 4


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("generated"))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= _STANDARD_SEEDS)) for seed in range(24)]
)
def test_seed(workshop, seed):
    case = Case.of(seed)
    print(case)
    workshop.check(case)


def test_a_child_of_vfork_is_counted(workshop):
    assert workshop.check(Case("barrier 3\nvfork 1\n  barrier 500\nbarrier 4\n")) == {"exact": 2}


def test_calls_that_an_exec_cuts_short_are_counted(workshop):
    case = Case("apply 1\n  leaf 1\napply 1\n  threads 1\n    task 1\n      exec 1\n        leaf 2\n")
    assert workshop.check(case) == {"exact": 3}


@pytest.mark.slow
def test_a_call_in_flight_inside_a_sampled_one_is_kept(workshop):
    script = "apply 1\n  repeat 200000\n    apply 1\n      leaf 1\n  task 1\n    exit 0\n"
    assert workshop.check(Case(script, options=())) == {"sampled": 2, "exact": 1}
