import itertools

import numpy as np
import pytest
from scipy import stats

from bandprobe.core.statistics import holm, images_needed, mean_test, paired_interval, paired_test


def pair(gained, lost, count):
    first, second = np.zeros((2, count), np.float32)
    second[:gained], first[gained : gained + lost] = 1, 1
    return first, second


@pytest.mark.parametrize("count", [12, 300])
def test_the_test_is_scipys_and_the_interval_agrees_with_it(count):
    for gained, lost in itertools.product((0, 1, 2, 5, 6, 10, 12, 25), repeat=2):
        if gained + lost <= count:
            runs = pair(gained, lost, count)
            p, (lower, upper) = paired_test(*runs).p, paired_interval(*runs)
            assert p == pytest.approx(stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1, rel=1e-9)
            assert mean_test(*runs) == p
            assert -1 <= lower <= (gained - lost) / count <= upper <= 1
            assert (lower > 0 or upper < 0) == (p < 0.05)


def test_the_interval_is_the_quantile_that_defines_it():
    random = np.random.default_rng(0)
    flips, gains = random.beta(26, 75, 400_000), random.beta(20, 7, 400_000)
    wanted = np.quantile(flips * (2 * gains - 1), 0.025)
    assert paired_interval(*pair(20, 6, 100))[0] == pytest.approx(wanted, abs=1e-3)


def test_the_interval_covers_the_truth():
    count, outcomes = 14, [each for each in itertools.product(range(15), repeat=2) if sum(each) <= 14]
    lower, upper = np.transpose([paired_interval(*pair(*each, count)) for each in outcomes])
    for gain, loss in [(0.02, 0.02), (0.3, 0.01), (0.1, 0.4), (0.45, 0.45), (0.9, 0.05)]:
        chances = stats.multinomial(count, [gain, loss, 1 - gain - loss]).pmf([(*e, count - sum(e)) for e in outcomes])
        assert chances[(lower <= gain - loss) & (gain - loss <= upper)].sum() >= 0.95


def test_on_many_shares_the_interval_is_nearly_students():
    first, second = np.random.default_rng(0).random((2, 1000))
    wanted = tuple(stats.ttest_rel(second, first).confidence_interval())
    assert paired_interval(first, second) == pytest.approx(wanted, abs=5e-4)


def test_on_shares_the_interval_agrees_with_the_test_and_covers_the_truth():
    random = np.random.default_rng(0)
    for count in (1, 3, 4, 6, 10, 40, 300):
        runs = random.binomial(16, [[0.5], [0.45]], (500, 2, count)) / 16
        lower, upper = np.transpose([paired_interval(*each) for each in runs])
        assert ((lower > 0) | (upper < 0)).tolist() == [mean_test(*each) < 0.05 for each in runs]
        assert np.mean((lower <= -0.05) & (upper >= -0.05)) >= 0.94
    lower, upper = paired_interval(np.ones(4), np.full(4, 69 / 70))
    assert lower < -1 / 70 < 0 < upper


@pytest.mark.parametrize(("difference", "flipping"), [(0.01, 0.01), (0.02, 0.1), (0.1, 0.3), (0.25, 0.25)])
def test_the_images_needed_give_the_promised_power(difference, flipping):
    random = np.random.default_rng(0)
    flips = random.binomial(images_needed(difference, flipping), flipping, 20_000)
    lost = random.binomial(flips, (1 - difference / flipping) / 2)
    assert 0.79 < (stats.binom.cdf(lost, flips, 0.5) < 0.025).mean() < 0.96


def test_shares_are_weighed_as_in_scipys_permutation_test():
    first, second = np.random.default_rng(0).random((2, 400)) + np.array([[0], [0.05]])
    wanted = stats.permutation_test([second - first], np.mean, permutation_type="samples", random_state=0).pvalue
    assert 0.01 < wanted < 0.6 and wanted - 0.01 < mean_test(first, second) < wanted + 0.04


@pytest.mark.parametrize(("count", "draws"), [(8, 1), (200, 1), (8, 16), (200, 16), (200, 70)])
def test_equal_models_raise_at_most_5_percent_false_alarms(count, draws):
    random = np.random.default_rng(0)
    runs = random.binomial(draws, random.beta(0.4, 0.4, (3000, 1, count)), (3000, 2, count)) / draws
    assert np.mean([mean_test(*each) < 0.05 for each in runs]) <= 0.05


def test_holms_adjustment():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
