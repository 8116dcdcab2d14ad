import json

import numpy as np
import pytest
from geometry import stored_as
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import sct


@pytest.mark.parametrize("row", range(4))
def test_scores_equal_the_challenge_organisers(row, public_data, cli):
    expected = json.loads((public_data / "metrics.json").read_text())[row]
    image, ct, mask = (public_data / expected.pop(key) for key in ("sct", "ct", "mask"))
    scores = json.loads(cli("evaluate", image, ct, "--mask", mask, "--json").out)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_constant_error_has_closed_forms(patient):
    scores = sct.evaluate(patient.ct.with_data(patient.ct.data + 40), patient.ct, patient.mask)
    assert scores["mae"] == 40
    assert scores["tissue_mae"] == {"air": 40, "soft": 40, "bone": 40}
    assert scores["psnr"] == pytest.approx(20 * np.log10(4095 / 40))
    assert scores["psnr_2023"] == pytest.approx(20 * np.log10(4024 / 40))
    assert scores["paper"]["mae"] == pytest.approx(80 / 4095, rel=1e-4)


def test_tissues_are_told_apart_by_the_real_ct(patient):
    wrong_bone = patient.ct.with_data(np.where(patient.ct.data >= 200, 0, patient.ct.data))
    errors = sct.evaluate(wrong_bone, patient.ct)["tissue_mae"]
    assert errors["air"] == errors["soft"] == 0
    assert errors["bone"] == pytest.approx(patient.ct.data[patient.ct.data >= 200].mean())


def test_paper_scores_equal_scikit_image_on_axial_slices(patient):
    x, y = ((v.data.T + 1024) / 4095 * 2 - 1 for v in (patient.cbct, patient.ct))
    paper = sct.evaluate(stored_as(patient.cbct, (2, 0, 1), (1, -1, 1)), patient.ct)["paper"]
    for key, metric in {"ssim": structural_similarity, "psnr": peak_signal_noise_ratio}.items():
        expected = np.mean([metric(a, b, data_range=2) for a, b in zip(x, y, strict=True)])
        assert paper[key] == pytest.approx(expected, rel=1e-5)


def test_a_mask_and_a_ct_in_another_axis_order_give_the_same_scores(patient):
    ct, mask = (stored_as(v, (1, 2, 0), (-1, 1, -1)) for v in (patient.ct, patient.mask))
    expected = sct.evaluate(patient.cbct, patient.ct, patient.mask)
    assert sct.evaluate(patient.cbct, ct, mask) == expected


def test_what_has_no_value_is_null_with_a_reason(patient):
    thin = patient.ct.with_data(patient.ct.data[:, :, :2])
    scores = json.loads(json.dumps(sct.evaluate(thin, thin), allow_nan=False))
    assert scores["mae"] == 0
    assert scores["ssim"] is scores["ms_ssim"] is scores["psnr"] is None
    assert all(word in " ".join(scores["notes"]) for word in ("No mask", "thin", "infinite"))


def test_images_that_do_not_overlap_and_empty_masks_are_refused(patient):
    far = sct.Volume(patient.ct.data, patient.ct.affine + np.eye(4, k=3) * 5000)
    with pytest.raises(sct.InputError, match="overlap"):
        sct.evaluate(patient.ct, far)
    with pytest.raises(sct.InputError, match="mask is empty"):
        sct.evaluate(patient.ct, patient.ct, patient.mask.with_data(patient.mask.data * 0))
