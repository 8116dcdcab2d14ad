"""The pieces of quality control, each against something independent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sct
from sct.data.phantoms import phantom
from sct.findings import decide_verdict, list_reasons
from sct.imaging.scan import find_body
from sct.models.vgg import Vgg16, from_imagenet
from sct.qc import cascade, failures, screens
from sct.qc.assessment import Limits, flag_slices, report_slices
from sct.qc.calibration import Calibration, conformal_factor
from sct.qc.prediction import Prediction
from sct.qc.stacks import Stack, augmented
from sct.workflows.qc_compare import p_values

CALIBRATION = Calibration(1.5, 10, 100.0, {"jump": 1.0})


@pytest.fixture(scope="module")
def stack():
    _, ct, mask = phantom((64, 64, 30), np.random.default_rng(5))
    return Stack.of(find_body(ct, mask), 0)


def test_vgg_16_has_its_published_size():
    shapes = jax.eval_shape(
        Vgg16(1000, (7, 7)).init, jax.random.key(0), jnp.zeros((1, 224, 224, 3))
    )
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 138_357_544


def test_imagenet_tensors_go_where_pytorchs_layout_says():
    rng, tensors, inputs = np.random.default_rng(0), {}, 3
    for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        tensors[f"features.{index}.weight"] = rng.normal(size=(2, inputs, 3, 3)).astype("f4")
        tensors[f"features.{index}.bias"], inputs = np.full(2, index), 2
    for name, shape in {"fc1": (4, 2, 7, 7), "fc2": (4, 4, 1, 1)}.items():
        tensors[f"pre_logits.{name}.weight"] = rng.normal(size=shape).astype("f4")
        tensors[f"pre_logits.{name}.bias"] = np.zeros(4)
    params, features = from_imagenet(tensors, (7, 7)), rng.normal(size=(7, 7, 2))
    assert params["Conv_4"]["bias"][0] == 10
    assert params["Conv_0"]["kernel"][0, 2, 0, 1] == pytest.approx(
        tensors["features.0.weight"][1, :, 0, 2].sum()
    )
    expected = np.einsum("ochw,hwc->o", tensors["pre_logits.fc1.weight"], features)
    np.testing.assert_allclose(features.ravel() @ params["Dense_0"]["kernel"], expected, atol=1e-4)


def test_the_regressors_ranges_are_those_of_table_1():
    within = cascade.within_ranges(np.arange(150), cascade.PAPER_BINS["mr"])
    spans = [np.flatnonzero(each)[[0, -1]].tolist() for each in within]
    assert spans == [[0, 52], [42, 59], [49, 73], [63, 149]]
    method = cascade.Cascade((32, 32), 1, cascade.PAPER_BINS["mr"])
    assert method.offset_of(400, 3) == method.offset_of(100, 3) > method.offset_of(99, 3)


def test_quartile_bins_balance_the_classes_and_near_misses_count_less():
    mae = np.random.default_rng(0).lognormal(4, 0.5, 400)
    classes = cascade.classes_of(mae, cascade.quartile_bins(mae))
    assert np.bincount(classes).tolist() == [100] * 4
    assert [cascade.weighted_accuracy(np.array([n]), np.array([0])) for n in (0, 3)] == [1, 0]


def test_intervals_cover_new_patients_whose_slices_are_alike():
    rng = np.random.default_rng(0)

    def patients(count):
        return [60 * np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.1, 30)) for _ in range(count)]

    def coverage():
        factor = conformal_factor(patients(16), [np.full(30, 60.0)] * 16)
        low, high = Calibration(factor, 16, 0, {}).interval(np.array(60.0))
        new = np.concatenate(patients(20))
        return np.mean((low <= new) & (new <= high))

    assert 0.87 < np.mean([coverage() for _ in range(200)]) < 0.93


@pytest.mark.parametrize("kind", failures.FAILURES)
def test_a_planted_failure_stays_in_the_body_and_grows_with_its_size(kind, stack):
    hu, mask = stack.hu[14:17], stack.mask[14:17]

    def change(size, seed):
        site = failures.Site(hu, mask, stack.spacing_mm[1], np.random.default_rng(seed))
        return np.abs(failures.plant(kind, site, size) - hu)

    assert not change(1, 0)[~mask].any()
    small, large = (sum(change(size, seed).sum() for seed in range(6)) for size in (0, 1))
    assert large > 1.3 * small > 0
    assert not set(failures.TRAINING_SIZES) & set(failures.TEST_SIZES)


def test_screens_point_at_the_faulty_slice(stack):
    def spoilt(plane):
        hu = stack.hu.copy()
        hu[12] = np.where(stack.mask[12], plane, -1000)
        return Stack(hu, stack.mask, stack.spacing_mm, stack.kept)

    jumps = screens.jumps(spoilt(stack.hu[27]))
    assert jumps[12] > 1.5 > 1 > np.delete(jumps, 12).max()
    twice = spoilt(stack.hu[27])
    twice.hu[13] = twice.hu[12]
    assert np.flatnonzero(screens.jumps(twice) > 1.2).tolist() == [12, 13]
    squares = np.indices(stack.hu.shape[1:]).sum(0) % 2 * 80 - 40
    waves = screens.patterns(spoilt(stack.hu[12] + squares))
    assert 15 < waves[12] < 40 and np.delete(waves, 12).max() < 5
    rows = screens.describe(spoilt(stack.hu[12] + 100))[:, screens.LEVELS]
    assert np.flatnonzero(
        screens.novelty(rows, screens.describe(stack)[:, screens.LEVELS]) > 2
    ).tolist() == [12]


def test_augmentation_mirrors_and_moves_a_slice_whole():
    plane, rng = np.arange(1.0, 121).reshape(1, 10, 12), np.random.default_rng(0)
    images = [augmented(plane, (0,), (32, 32), rng) for _ in range(30)]
    assert all(image.sum() == plane.sum() for image in images)
    assert {image[image > 0][0] for image in images} == {1, 12}
    assert len({image.tobytes() for image in images}) > 10


@pytest.mark.parametrize(
    ("worst_hu", "count", "jump", "limits", "verdict"),
    [
        (99, 1, 0.9, {}, "pass"),
        (101, 1, 0.9, {}, "review"),
        (101, 1, 0.9, {"review_hu": 120}, "pass"),
        (101, 3, 0.9, {}, "fail"),
        (101, 3, 0.9, {"fail_share": 0.5}, "review"),
        (201, 1, 0.9, {}, "fail"),
        (80, 1, 0.9, {"fail_hu": 70}, "fail"),
        (50, 1, 1.1, {}, "review"),
        (50, 1, np.nan, {}, "review"),
        (50, 1, 1.1, {"tolerance": 2}, "pass"),
    ],
)
def test_the_verdict_follows_the_limits(worst_hu, count, jump, limits, verdict):
    prediction = Prediction(np.array([worst_hu] * count + [50.0] * (10 - count)), np.zeros(1))
    signs = {"jump": np.array([jump] + [0] * 9)}
    slices = flag_slices(range(10), prediction, signs, CALIBRATION, Limits(**limits))
    findings = report_slices(slices, CALIBRATION, Limits(**limits))
    assert decide_verdict(findings, has_estimate=True) == verdict
    assert bool(list_reasons(findings)) == (verdict != "pass")


def test_a_saturated_value_never_passes():
    limits = Limits(review_hu=500)
    slices = flag_slices(range(2), Prediction(np.array([100.0, 99.0])), {}, CALIBRATION, limits)
    assert [(each.at_least, each.flagged) for each in slices] == [(True, True), (False, False)]
    with pytest.raises(sct.InputError, match="review_hu"):
        Limits(review_hu=np.nan)


def test_the_test_by_patient_is_not_fooled_by_one_patients_many_slices():
    def side(misses):
        return {
            str(n): {"true_hu": [50 + m] * 200, "predicted_hu": [50] * 200}
            for n, m in enumerate(misses)
        }

    by_slice, by_patient = p_values(side([1, 5, 3]), side([2, 4, 9]))
    assert by_slice < 1e-6 and by_patient > 0.3
