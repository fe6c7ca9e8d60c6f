import numpy as np
import pytest

from quantship.stages.evals.paired import NonInferiority, Paired
from tests.support.paired_simulation import simulate


def decide(n, lost, gained, margin=0.02, tasks=1, baseline=0.6):
    test = NonInferiority(n, margin, tasks, stop_early=False)
    return test.decide(Paired(n, baseline * n, lost, gained), is_early=False)[0]


@pytest.mark.parametrize(("n", "lost", "gained"), [(21, 7, 1), (500, 40, 25)])
def test_the_score_statistic_is_1_96_at_both_bounds(n, lost, gained):
    """Here the likeliest rates are found numerically, and the statistic is Pearson's, which equals the score's."""
    counts = np.array([lost, gained, n - lost - gained])
    for bound in Paired(n, n / 2, lost, gained).compute_interval(0.025):
        rates = np.linspace(max(0, -bound), (1 - bound) / 2, 100_000)[1:-1]
        cells = np.stack([rates, rates + bound, 1 - 2 * rates - bound], axis=1)
        expected = n * cells[np.argmax(np.log(cells) @ counts)]
        assert np.sqrt(((counts - expected) ** 2 / expected).sum()) == pytest.approx(1.96, abs=0.005)


def test_few_items_without_a_flip_prove_nothing():
    assert Paired(20, 10, 0, 0).compute_interval(0.025) == pytest.approx((-0.161, 0.161), abs=1e-3)
    assert (decide(20, 0, 0), decide(200, 0, 0)) == ("inconclusive", "pass")


@pytest.mark.parametrize(("lost", "gained"), [(10, 0), (0, 10)])
def test_the_interval_holds_the_difference_when_every_item_flips(lost, gained):
    paired = Paired(10, lost, lost, gained)
    low, high = paired.compute_interval(0.025)
    assert -1 <= low <= paired.difference <= high <= 1 and high - low > 0.3


def test_only_a_loss_beyond_the_margin_fails():
    assert decide(20_000, 500, 300) == "pass"  # a real loss, of one point
    assert decide(1000, 60, 35) == "inconclusive"
    assert decide(1000, 90, 30) == "fail"


def test_a_task_that_the_baseline_cannot_do_passes_nothing():
    assert decide(1000, 0, 0, baseline=0) == "inconclusive"


def test_fractional_scores_count_as_parts_of_a_flip():
    assert Paired.of([(1, 0.5), (0.25, 0.5), (1, 1)]) == (3, 2.25, 0.5, 0.25)


@pytest.mark.parametrize(("lost", "gained", "verdict"), [(10, 10, "pass"), (20, 10, "fail")])
def test_the_items_needed_settle_the_test_and_far_fewer_do_not(lost, gained, verdict):
    needed = NonInferiority(200, 0.02, 1, stop_early=False).count_items_needed(Paired(200, 120, lost, gained))
    verdicts = [decide(n, lost * n / 200, gained * n / 200) for n in (needed, round(0.85 * needed))]
    assert verdicts == [verdict, "inconclusive"]


def test_no_number_of_items_settles_a_loss_that_equals_the_margin():
    assert NonInferiority(100, 0.02, 1, stop_early=True).count_items_needed(Paired(100, 60, 5, 3)) is None


@pytest.mark.parametrize("margin", [0, 0.02])
def test_a_variant_as_good_as_its_baseline_fails_in_under_5_percent_of_runs_over_all_tasks(margin):
    assert simulate((1000,) * 8, flip_rate=0.1, difference=0, margin=margin, runs=500)["rejected"] < 0.05


def test_early_looks_do_not_pass_a_variant_at_the_margin_too_often():
    shares = simulate((4000,), flip_rate=0.06, difference=-0.02, margin=0.02, runs=2000)
    assert shares["pass"] < 0.035 and shares["covered"] > 0.94


def test_a_clear_loss_is_found_on_a_fraction_of_the_items():
    shares = simulate((4000,), flip_rate=0.25, difference=-0.15, margin=0.02, runs=100)
    assert shares["rejected"] == 1 and shares["items"] < 0.1
