"""The U-Nets: their inputs, their training and their results."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from conftest import SMALL_UNET, assert_refused, interrupted_at_checkpoint
from exports import export, series
from geometry import ORDERS, assert_same_in_patient_space, stored_as
from scipy import ndimage

import sct
from sct.cli import main
from sct.config import load_config
from sct.data.phantoms import imitate_mr, write_phantoms
from sct.imaging.scan import find_body
from sct.models import histogram
from sct.models.unet import SLICES
from sct.translation import patches
from sct.translation.cues import Stack, smooth
from sct.translation.regression import Regressor, vote

pytestmark = [pytest.mark.xdist_group("unet"), pytest.mark.usefixtures("no_drawing")]


def unet_args(root, workdir, *extra, config="unet"):
    flags = f"--config={config}", f"--workdir={workdir}", f"--config.data.root={root}"
    return ["train", *flags, *SMALL_UNET, "--config.data.split=(4,1,1)", *extra]


def results(run):
    return json.loads((run / "results.json").read_text())


def weights(run):
    return (run / "model/weights.npz").read_bytes()


@pytest.fixture(scope="module")
def run(data_set, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "unet"
    assert main(unet_args(data_set, workdir)) == 0
    return workdir


@pytest.fixture(scope="module")
def model(run):
    return sct.load_model(run)


@pytest.fixture(scope="module")
def mr_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mr")
    write_phantoms(folder / "data", 6, (32, 32, 8), 0, "mr")
    args = unet_args(
        folder / "data", folder / "run", "--config.model.voting=true", config="unet_mr"
    )
    assert main(args) == 0
    return folder / "run"


def test_it_learns(run):
    mean = results(run)["test"]["mean"]
    assert mean["sct"]["mae"] < 0.7 * mean["input"]["mae"]
    assert "simulated phantoms" in (run / "report.html").read_text()


@pytest.mark.parametrize("config", ["unet", "unet_from_ct"])
def test_a_stopped_run_ends_with_the_same_bits(config, data_set, tmp_path, cli):
    def train(name):
        return cli(*unet_args(data_set, tmp_path / name, "--config.train.steps=8", config=config))

    with interrupted_at_checkpoint(2):
        assert train("resumed").status == 130
    assert train("resumed").status == train("straight").status == 0
    assert weights(tmp_path / "resumed") == weights(tmp_path / "straight")


def test_axis_order_offset_and_air_change_nothing(model, patient):
    expected = sct.translate(model, patient.cbct)
    for order in ORDERS[::5]:
        result = sct.translate(model, stored_as(patient.cbct, *order))
        assert_same_in_patient_space(result, expected, atol=0.01)
    padded = np.pad(patient.cbct.data, [(9, 30), (3, 14), (2, 1)], constant_values=-1000)
    result = sct.translate(model, patient.cbct.with_data(padded + 1000)).data
    np.testing.assert_allclose(result[9:-30, 3:-14, 2:-1], expected.data, atol=0.01)


@pytest.mark.parametrize("voting", [False, True])
def test_an_idle_network_returns_every_voxel_to_its_place(voting, model, patient):
    idle = jax.tree.map(np.zeros_like, model.params["axial"])
    method = replace(model.architecture, voting=voting)
    idle = replace(model, architecture=method, params=dict.fromkeys(method.planes, idle))
    inside = patient.mask.data > 0
    hu = patient.cbct.data[inside]
    # All that remains is the scale that puts soft tissue at 0 HU.
    expected = (hu + 1000) * 1000.0 / (np.median(hu[hu > -700]) + 1000) - 1000.0
    found = sct.translate(idle, patient.cbct, patient.mask).data[inside]
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_an_ensemble_is_the_mean(model, patient, mr_run):
    other = replace(model, params=jax.tree.map(lambda x: x / 2, model.params))
    each = [sct.translate(one, patient.cbct).data for one in (model, other)]
    together = sct.translate([model, other], patient.cbct).data
    np.testing.assert_allclose(together, np.mean(each, 0), atol=0.01)
    with pytest.raises(sct.InputError, match="all for MR"):
        sct.translate([model, sct.load_model(mr_run)], patient.cbct)


def test_voting_overrules_one_plane():
    found = vote(np.array([0, 0, 900]), np.array([30, 20, 20]), np.array([60, 900, 1000]))
    np.testing.assert_array_equal(found, [30, 10, 950])


def test_fine_tuning_starts_from_the_model(run, data_set, trained, tmp_path, cli):
    def tune(name, start, *extra):
        flags = f"--config.model.pretrained={start}", "--config.train.learning_rate=1e-9", *extra
        return cli(*unet_args(data_set, tmp_path / name, *flags, config="unet_tune"))

    assert tune("a", run).status == 0
    before, after = (results(r)["test"]["mean"]["sct"]["mae"] for r in (run, tmp_path / "a"))
    assert after == pytest.approx(before, rel=1e-3)
    assert "after 4 simulated phantoms" in results(tmp_path / "a")["trained_on"]
    assert_refused(tune("b", run, "--config.model.levels=3"), "levels")
    assert_refused(tune("b", run, "--config.seed=3"), "cannot be held out")
    for file in data_set.glob("*/*.nii.gz"):
        sct.save(sct.load(file), tmp_path / "copy" / file.parent.name / f"{file.name[:-7]}.mha")
    copy = f"--config.data.root={tmp_path / 'copy'}"
    assert_refused(tune("c", run, copy, "--config.seed=3"), "cannot be held out")
    assert_refused(cli("train", "--config=unet_tune"), "model.pretrained")
    assert_refused(tune("b", trained), "no U-Net")


def test_an_mr_gives_the_same_sct_on_any_scale(mr_run, patient):
    mean, model = results(mr_run)["test"]["mean"], sct.load_model(mr_run)
    assert mean["sct"]["mae"] < mean["water"]["mae"]
    mr = imitate_mr(patient.ct, np.random.default_rng(0))
    scaled = mr.with_data(np.pad(mr.data * 0.125, [(0, 20), (0, 0), (0, 0)]))
    result, inside = sct.translate(model, mr), find_body(mr, kind="mr").mask
    np.testing.assert_allclose(sct.translate(model, scaled).data[:-20], result.data, atol=0.1)
    assert inside.sum() == pytest.approx(patient.mask.data.sum(), rel=0.1)


def test_a_cbct_is_refused_by_an_mr_model(mr_run, patient, tmp_path, cli):
    sct.save(patient.cbct, tmp_path / "scan.nii")
    sct.save(patient.cbct.with_data(patient.cbct.data + 1000), tmp_path / "cbct.nii")
    sct.save(patient.ct.with_data(patient.ct.data + 1000), tmp_path / "unshaded.nii")
    export(series(patient.cbct), tmp_path / "dicom")
    for name in ("scan.nii", "cbct.nii", "unshaded.nii", "dicom"):
        assert_refused(cli("translate", mr_run, tmp_path / name, tmp_path / "o.nii"), name, "an MR")


@pytest.mark.parametrize("warp", [0, 1])
def test_a_patch_keeps_its_image_mask_and_ct_together(warp, patient):
    body, rng = find_body(patient.ct, patient.mask), np.random.default_rng(0)
    pair = patches.Pair(
        Stack(body.image.data, body.mask, body.image.spacing_mm, 0), body.image.data
    )
    for size in (16, 64) * 10:
        image = patches.patch(*patches.draw_slice(pair, size, rng), size, warp, rng)
        np.testing.assert_allclose(image[..., SLICES // 2], image[..., -1], atol=1e-5)
        assert image[..., SLICES][image[..., -1] > 0.9].all() and image[..., SLICES].any()


def test_the_cues_blur_is_gaussian():
    image = np.random.default_rng(0).random((40, 57))
    expected = ndimage.gaussian_filter(image, (4, 11), mode="constant")
    np.testing.assert_allclose(smooth(image, np.array([4, 11])), expected, atol=1e-3)


def test_the_large_config_has_a_winners_size():
    model = load_config("unet_large").model.to_dict()
    del model["pretrained"]
    shapes = jax.eval_shape(Regressor("cbct", **model).init, jax.random.key(0))
    assert 20e6 < sum(x.size for x in jax.tree.leaves(shapes)) < 40e6


def test_a_voting_model_refuses_slices_of_another_thickness(mr_run, patient):
    mr = imitate_mr(patient.ct, np.random.default_rng(0))
    with pytest.raises(sct.InputError, match="votes across slices"):
        sct.translate(sct.load_model(mr_run), sct.Volume(mr.data, mr.affine * [1, 1, 2, 1]))


def test_cubic_interpolation_keeps_pixels_and_follows_a_smooth_image():
    places = np.indices((20, 30)).astype(float)
    wave = lambda at: np.sin(at[0] / 4) * np.cos(at[1] / 5)  # noqa: E731
    image, between = wave(places)[None], places[:, 2:-3, 2:-3] + np.reshape([0.5, 0.3], (2, 1, 1))
    np.testing.assert_allclose(patches._cubic(image, places), image, atol=1e-6)
    np.testing.assert_allclose(patches._cubic(image, between)[0], wave(between), atol=0.02)
    assert not patches._cubic(image, places - 40).any()


def test_bfloat16_trains_to_nearly_the_same_loss(run, data_set, tmp_path, cli):
    assert cli(*unet_args(data_set, tmp_path, "--config.train.precision=bfloat16")).status == 0
    exact, rounded = (results(each)["validation"]["mae"] for each in (run, tmp_path))
    assert exact != rounded == pytest.approx(exact, rel=0.1)


def test_a_histogram_gives_back_its_value_and_the_likelier_of_two():
    hu = np.array([-1000, -640, -75, 0, 37, 900, 1850, 3071])
    logits = np.zeros((len(hu), len(histogram.BINS_HU)), np.float32)
    slope = jax.grad(lambda x: histogram.cross_entropy(x, 1 + hu / 1000).sum())(logits)
    shares = 1 / len(histogram.BINS_HU) - slope
    np.testing.assert_allclose(shares @ histogram.BINS_HU, hu, atol=0.1)
    found = 1000 * (histogram.median(shares) - 1)
    np.testing.assert_allclose(found, hu, atol=3, rtol=0.02)
    bone_or_air = 1000 * (histogram.median(0.7 * shares[5] + 0.3 * shares[0]) - 1)
    assert bone_or_air == pytest.approx(900, abs=25)
