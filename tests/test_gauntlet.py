"""The quick ones among the opaque defences of benchmarks/gauntlet, against their tailored attacks."""

import importlib
import sys
from pathlib import Path

import pytest

QUICK = ["thermometer", "generator_projection", "distillation", "static_int8", "weakness_into_strength"]


@pytest.fixture(scope="module")
def cases():
    sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
    yield importlib.import_module("gauntlet").CASES
    sys.path.pop(0)


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.filterwarnings("ignore")
def test_auto_matches_the_tailored_attack(name, cases):
    case = cases[name]
    result = case.evaluate()
    assert case.figure(result) <= case.tailored + case.tolerance and not result.inconclusive


def test_a_defence_that_auto_cannot_see_into_is_not_called_robust(cases):
    assert not cases["sparse_fourier"].too_high(cases["sparse_fourier"].evaluate())
