import contextlib
import time

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bandprobe as bp
from bandprobe.core.randomness import Draws
from bandprobe.core.specs import Spec, parse_number, parse_spec
from bandprobe.core.statistics import wilson_interval

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
names = st.sampled_from(["low", "mim", "steps", "a_b"])
text = st.text(st.characters(categories=["L", "N"]) | st.sampled_from(" /\\:.,()='"), max_size=12)
values = st.integers(-(10**9), 10**9) | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | text


@seeded
@given(st.builds(Spec, names, st.tuples(values), st.dictionaries(names, values)))
def test_a_spec_survives_printing(spec):
    assert parse_spec(str(spec)) == spec


@seeded
@given(st.lists(st.sampled_from([*"()[],=/-'\"\\. 019e*_\0\n", "mim", "low", "jpeg", "steps", "1e999", "None"])))
def test_any_text_builds_or_is_a_clear_error(pieces):
    with contextlib.suppress(bp.InputError):
        component = bp.build("".join(pieces))
        assert bp.build(component.spec).spec == component.spec


def test_fractions_words_and_windows_paths():
    assert parse_number(" 8/255") == 8 / 255
    assert parse_spec(r"F(ol, eps=-1/4, on=true, at='C:\new\x')") == Spec(
        "f", ("ol",), {"eps": -0.25, "on": True, "at": r"C:\new\x"}
    )


def test_specs_are_never_evaluated(tmp_path):
    with pytest.raises(bp.InputError, match="Cannot read"):
        bp.build(f"mim(steps=__import__('pathlib').Path('{tmp_path}/x').touch())")
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mimm", "Did you mean 'mim'"),
        ("mim(step=3)", "Did you mean 'steps'"),
        ("mim(steps=0)", "greater than or equal to 1"),
        ("mim(steps=2.5)", "integer"),
        ("mim(steps=1, steps=2)", "Cannot read"),
        ("low", "missing a required argument"),
        ("jpeg(quality=1/0)", "division by zero"),
        ("low(" + "1" * 5000 + ")", "the limit is 4,096"),
        ("low(" + "[" * 50 + "]" * 50 + ")", "nested more than"),
        ("low(" + "-" * 4000 + "1)", "Cannot read"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_specs_name_the_cause(spec, message):
    with pytest.raises(bp.InputError, match=message):
        bp.build(spec)


def test_a_huge_spec_is_refused_without_being_read():
    started = time.process_time()
    with pytest.raises(bp.InputError, match="limit"):
        bp.build("(" * 50_000_000)
    assert time.process_time() - started < 2


def test_draws_follow_their_distributions_and_belong_to_the_image():
    draws = Draws.of(1, torch.arange(200))
    assert scipy.stats.kstest(draws.uniform(100).flatten(), "uniform").pvalue > 0.001
    assert scipy.stats.kstest(draws.normal(100).flatten(), "norm").pvalue > 0.001
    assert torch.equal(Draws.of(1, torch.tensor([7])).uniform(5), draws.uniform(5)[7:8])
    others = [draws.fork("judge"), Draws.of(1 + 2**32, torch.arange(200)), draws.split(torch.ones(200).long())]
    streams = torch.stack([each.uniform(100).flatten() for each in (draws, *others)])
    assert (torch.corrcoef(streams) - torch.eye(4)).abs().max() < 0.03


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 10), (550, 1000), (1, 1)])
def test_the_interval_equals_scipys(right, count):
    wanted = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(wanted))
