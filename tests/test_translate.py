import json
import shutil

import numpy as np
import pytest
from conftest import assert_refused
from geometry import ORDERS, assert_same_in_patient_space, stored_as
from scipy import ndimage

import sct
from sct import slicewise
from sct.translation import inference


@pytest.fixture(scope="module")
def model(trained):
    return sct.load_model(trained)


@pytest.fixture(scope="module")
def expected(model, patient):
    return sct.translate(model, patient.cbct)


def test_all_48_axis_orders_give_the_same_sct_on_their_own_grid(model, patient, expected):
    for order in ORDERS:
        stored = stored_as(patient.cbct, *order)
        result = sct.translate(model, stored)
        assert result.shares_grid(stored)
        assert_same_in_patient_space(result, expected)


def test_every_voxel_returns_to_its_place(model, patient, monkeypatch):
    monkeypatch.setattr(slicewise, "_apply", lambda network, params, images, count: images)
    result, inside = sct.translate(model, patient.cbct, patient.mask), patient.mask.data > 0
    np.testing.assert_allclose(result.data, np.where(inside, patient.cbct.data, -1000), atol=0.01)


def test_an_offset_changes_nothing(model, patient, expected):
    result = sct.translate(model, patient.cbct.with_data(patient.cbct.data + 1000))
    np.testing.assert_array_equal(result.data, expected.data)


@pytest.mark.parametrize("fill", [-1000, -2000, -3024])
def test_more_air_or_padding_changes_nothing(model, patient, expected, fill):
    padded = np.pad(patient.cbct.data, [(9, 30), (3, 14), (2, 1)], constant_values=fill)
    result = sct.translate(model, patient.cbct.with_data(padded)).data
    np.testing.assert_allclose(result[9:-30, 3:-14, 2:-1], expected.data, atol=0.01)
    assert (result[:, :, 0] == -1000).all()


def test_a_single_slice_of_odd_size(model, patient):
    single = patient.cbct.with_data(patient.cbct.data[1:, 1:, 3:4])
    assert sct.translate(model, single).data.shape == (35, 31, 1)


def test_metal_stays_metal_and_is_flagged(trained, patient, tmp_path, cli):
    data = patient.cbct.data.copy()
    data[18, 16, 4] = 9000
    sct.save(patient.cbct.with_data(data), tmp_path / "in.nii")
    assert "are metal" in cli("translate", trained, tmp_path / "in.nii", tmp_path / "out.mha").err
    assert sct.load(tmp_path / "out.mha").data[18, 16, 4] == 9000


def test_a_finer_scan_is_corrected_at_the_learned_scale_and_keeps_its_detail(
    model, patient, monkeypatch
):
    seen = []
    monkeypatch.setattr(
        inference, "translate_slices", lambda model, hu: seen.append(hu.shape) or hu + 50
    )
    data = ndimage.zoom(patient.cbct.data, (4, 4, 1), order=1)
    data[70, 60] = 1500
    fine = sct.Volume(data, patient.cbct.affine @ np.diag([0.25, 0.25, 1, 1]))
    result = sct.translate(model, fine)
    assert max(seen[0]) <= 36
    np.testing.assert_allclose((result.data - data)[50:90, 50:80], 50, atol=0.01)


def test_a_real_cbct_comes_back_on_its_grid(trained, public_data, tmp_path, cli):
    source = public_data / "pancreas/fraction-07/cbct.nii.gz"
    assert cli("translate", trained, source, tmp_path / "sct.nii.gz").status == 0
    assert sct.load(tmp_path / "sct.nii.gz").shares_grid(sct.load(source))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hu: np.clip(hu / 8 + 128, 0, 255), "picture"),
        (lambda hu: np.clip(hu + 1000, 0, None) / 3, "an MR"),
        (lambda hu: hu * 0 - 1000, "no body"),
    ],
)
def test_what_is_no_cbct_is_refused(change, cause, trained, patient, tmp_path, cli):
    sct.save(patient.cbct.with_data(change(patient.cbct.data)), tmp_path / "in.nii")
    result = cli("translate", trained, tmp_path / "in.nii", tmp_path / "out.nii")
    assert_refused(result, "in.nii", cause)
    assert not (tmp_path / "out.nii").exists()


def test_nothing_is_overwritten_without_force(trained, data_set, tmp_path, cli):
    source, output = data_set / "0XA000/cbct.nii.gz", tmp_path / "sct.nii"
    output.write_text("precious")
    assert_refused(cli("translate", trained, source, output), output, "--force")
    assert output.read_text() == "precious"
    result = cli("translate", trained, source, output, "--force", "--json")
    assert json.loads(result.out)["output"] == str(output)
    assert_refused(cli("translate", trained, output, output, "--force"), "also an input")


def test_a_data_set_goes_on_past_a_bad_patient(trained, data_copy, tmp_path, cli):
    (data_copy / "0XA000/cbct.nii.gz").write_bytes(b"junk")
    assert_refused(cli("translate", trained, data_copy, tmp_path / "out"), "1 of 6", "0XA000")
    assert len(list(tmp_path.glob("out/*/sct.nii.gz"))) == 5


def test_a_model_can_be_copied_and_its_damage_is_named(trained, patient, expected, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "copy")
    result = sct.translate(sct.load_model(folder), patient.cbct)
    np.testing.assert_array_equal(result.data, expected.data)
    (folder / "weights.npz").write_bytes((folder / "weights.npz").read_bytes()[:-5])
    with pytest.raises(sct.InputError, match=r"weights\.npz.*damaged"):
        sct.load_model(folder)
    (folder / "model.json").write_text('{"format": 99}')
    with pytest.raises(sct.InputError, match="version 99"):
        sct.load_model(folder)


def test_on_an_accelerator_every_product_keeps_float32(model, lax_convolutions, monkeypatch):
    monkeypatch.setattr("sct.backend.on_cpu", lambda: False)
    network, images = model.architecture.build_generator(), np.zeros((1, 1, 40, 44, 1), "f4")
    text = slicewise._apply.lower(network, model.params, images, 1).as_text()
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_bfloat16_changes_the_sct_a_little(trained, patient, expected, tmp_path, cli):
    sct.save(patient.cbct, tmp_path / "scan.nii")
    args = "translate", trained, tmp_path / "scan.nii", tmp_path / "sct.nii"
    assert_refused(cli(*args, "--precision=half"), "bfloat16")
    assert cli(*args, "--precision=bfloat16").status == 0
    assert 0 < np.abs(sct.load(tmp_path / "sct.nii").data - expected.data).mean() < 2


@pytest.mark.parametrize("scale", [1e-3, 30])
def test_a_spacing_in_the_wrong_unit_is_refused(scale, model, patient):
    wrong = sct.Volume(patient.cbct.data, np.diag([scale] * 3 + [1]) @ patient.cbct.affine)
    with pytest.raises(sct.InputError, match="check the spacing"):
        sct.translate(model, wrong)
