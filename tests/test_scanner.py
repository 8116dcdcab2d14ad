"""The simulated scanner, against closed forms and the artefacts that physics predicts."""

import jax
import numpy as np
import pytest
from conftest import assert_refused

import sct
from sct.data.scanner import Scanner, project, scan
from sct.data.simulation import SLAB

SIZE, RADIUS = 64, 24
PIXELS = np.arange(SIZE) - (SIZE - 1) / 2
RADII = np.hypot(PIXELS[:, None], PIXELS)
DISC = np.clip(RADIUS + 0.5 - RADII, 0, 1).astype(np.float32)
MIDDLE, RIM = RADII < 6, abs(RADII - 19) < 2


def scanned(image=DISC, moving=0.0, **settings):
    image, moving = (
        np.broadcast_to(x, (SLAB, SIZE, SIZE)).T.astype("f4") for x in (image.T, moving)
    )
    scanner = Scanner(**{"water": 0.1, "distance": 200.0, "views": 121, **settings})
    return np.asarray(scan(image, moving, scanner, jax.random.PRNGKey(0)))


@pytest.mark.parametrize("angle", [0.0, 0.7, 2.0, 4.1])
def test_a_discs_projections_are_its_chords(angle):
    detector = np.arange(-20.0, 21)
    found = project(DISC[..., None], np.stack([PIXELS] * 2), detector, angle, 100.0)[:, 0]
    miss = detector * 100 / np.hypot(100, detector)
    np.testing.assert_allclose(found, 2 * np.sqrt(RADIUS**2 - miss**2), rtol=0.01)


def test_a_perfect_scanner_gives_an_asymmetric_object_back_in_place():
    image = DISC + np.exp(-((PIXELS[:, None] - 9) ** 2 + (PIXELS + 5) ** 2) / 32)
    found = scanned(image, axis=(3.0, -2.0))[..., 0]
    np.testing.assert_allclose(found[RADII < 20], image[RADII < 20], atol=0.04)
    np.testing.assert_allclose(scanned(image, blur=0.0)[..., 0], image, atol=2e-3)


@pytest.mark.parametrize("fault", [{"hardening": 0.25}, {"scatter": 0.1, "scatter_reach": 20.0}])
def test_scatter_and_hardening_cup_a_disc(fault):
    found = scanned(**fault)
    assert found[MIDDLE].mean() + 0.03 < found[RIM].mean() < 1


def test_a_hundredth_of_the_photons_gives_ten_times_the_noise():
    low, high = ((scanned(photons=n) - scanned())[MIDDLE].std() for n in (1e5, 1e7))
    assert low / high == pytest.approx(10, rel=0.1)


def test_detector_gains_make_rings():
    error = (scanned(rings=0.01) - scanned())[..., 0]
    assert np.corrcoef(error[RADII < 20], error.T[RADII < 20])[0, 1] > 0.9


def test_few_views_and_motion_make_streaks_and_a_cut_field_a_bright_rim():
    air = abs(RADII - 29) < 2
    assert scanned(views=15)[air].std() > 3 * scanned()[air].std()
    assert (scanned(moving=1.0 * MIDDLE) - scanned())[RIM].std() > 0.01
    found = scanned(field=16.0, taper=2.0)
    assert found[abs(RADII - 14) < 1].mean() > found[MIDDLE].mean() + 0.1


def test_simulated_pairs_of_cts_lie_on_them_and_are_marked(data_set, tmp_path, cli):
    assert cli("simulate", tmp_path / "pairs", "--ct", data_set).status == 0
    folder = tmp_path / "pairs/0XB001"
    cbct, ct, mask = (sct.load(folder / f"{name}.nii.gz") for name in ("cbct", "ct", "mask"))
    assert sct.evaluate(ct, sct.load(data_set / "0XB001/ct.nii.gz"), mask)["mae"] < 0.5
    assert np.corrcoef(cbct.data[mask.data > 0], ct.data[mask.data > 0])[0, 1] > 0.8
    assert (folder / "simulated.json").exists()
    assert_refused(cli("simulate", tmp_path / "pairs", "--ct", data_set), "--force")
    assert_refused(cli("simulate", tmp_path, "--ct", tmp_path / "pairs", "--force"), "the input")
