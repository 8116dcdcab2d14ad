import numpy as np
import pytest

from sct.data.density import BIN_HU, GRID_HU, density, distance_hu
from sct.supervised import Progress, State, _keep_best
from sct.translation.selection import best, jumped, plateau
from sct.workflows.compare import bootstrap_interval
from sct.workflows.fit import pixels_per_parameter


def test_the_plateau_starts_where_the_fall_ends():
    losses = [*np.linspace(100, 10, 15), *[10] * 20]
    assert plateau(losses) == 15
    losses[5] = 1  # one easy patient is no plateau
    assert plateau(losses) == 15
    assert plateau([3.0]) == plateau([1, 2, 3, 4]) == 1


def test_best_knows_which_way_is_better():
    scores = {4: {"mae": 90.0, "paper": {"psnr": 30.0}}, 5: {"mae": 95.0, "paper": {"psnr": 31.0}}}
    assert (best(scores, "mae"), best(scores, "paper.psnr")) == (4, 5)


def test_only_a_sudden_rise_is_a_jump():
    assert jumped([80, 75, 78, 72, 200])
    assert not jumped([80, 75, 78, 72, 85])
    assert not jumped([200, 195, 198, 192, 60])


def test_the_density_equals_scipy_and_its_distance_is_the_shift():
    from scipy import stats

    hu = np.random.default_rng(0).normal(40, 100, 5000)
    expected = stats.gaussian_kde(hu, 15 / hu.std())(GRID_HU)
    np.testing.assert_allclose(density(hu), expected, atol=0.02 * expected.max())
    assert density(hu).sum() * BIN_HU == pytest.approx(1)
    assert distance_hu(density(hu), density(hu + 120)) == pytest.approx(120)


def test_pixels_per_parameter_is_the_papers():
    ratios = [pixels_per_parameter((436, 416), slices, 4_000_000) for slices in (50, 105)]
    assert ratios == pytest.approx([2.25, 4.75], abs=0.02)


def test_the_bootstrap_interval_nears_the_normal_one():
    values = np.random.default_rng(0).normal(100, 20, 400)
    margin = 1.96 * values.std() / 20
    expected = values.mean() - margin, values.mean() + margin
    assert bootstrap_interval(values) == pytest.approx(expected, abs=0.15)


def test_a_later_epoch_is_kept_within_the_slack_of_the_best():
    progress, kept = Progress(None, np.zeros(1), np.full(1, -np.inf), np.zeros(1, int)), []
    for epoch, error in enumerate([50, 40, 40.5, 41, 39], 1):
        latest = progress._replace(state=State(np.full(1, epoch), None, None))
        progress = _keep_best(latest, -np.array([error]), epoch, 0.02)
        kept.append(progress.best.item())
    assert kept == [1, 2, 3, 3, 5]
