import json

import numpy as np
import pytest
from exports import unpack

import sct
from sct.imaging.body import segment_body
from sct.imaging.scan import find_body
from sct.preprocessing.geometry import onto_grid, to_axial

X, Y = np.meshgrid(np.arange(-150, 150), np.arange(-130, 130), indexing="ij")
RADIUS = np.hypot(X / 110, Y / 80)
TRUNK, LUNG = RADIUS < 1, np.hypot(X - 70, Y) < 28
NOSE = (abs(X) < 3) & (Y < 0) & (Y > -98)


def scan(hu):
    noise = np.random.default_rng(0).normal(0, 10, (*hu.shape, 3)) * (hu[..., None] > -2000)
    return sct.Volume(hu[..., None] + noise, np.diag([-1.0, -1.0, 3.0, 1.0]))


def mask_of(volume):
    body = find_body(volume)
    return onto_grid(body.image.with_data(body.mask), volume, fill=0).data > 0.5


@pytest.mark.parametrize("tissue_hu", [30, -340])
def test_the_body_keeps_inner_air_and_nose_and_loses_couch_and_shell(tissue_hu):
    couch = ((Y >= 80) & (Y < 84)) | ((Y >= 120) & (Y < 124))
    shell = (RADIUS > 1) & (RADIUS < 1.02) & (Y < 0) | ((abs(X) == 110) & (Y > -10))
    mask = segment_body(
        to_axial(
            scan(np.select([LUNG, TRUNK | NOSE, couch | shell], [-1000, tissue_hu, 200], -1000))
        )
    ).T
    assert mask[RADIUS < 0.98].all() and mask[NOSE].all()
    assert not mask[(RADIUS > 1.08) & (abs(X) > 25)].any()
    assert not mask[Y > 84].any()


def test_a_field_of_view_that_cuts_the_body_is_flagged_and_bounds_the_mask(trained, tmp_path, cli):
    hu, field = np.select([LUNG, TRUNK], [-780, 30], -990), np.hypot(X, Y) < 90
    assert not find_body(scan(hu)).fov.is_truncated
    assert not find_body(scan(np.where(np.hypot(X, Y) < 125, hu, -3024))).fov.is_truncated
    assert find_body(scan(hu[60:-60])).fov.is_truncated
    cut = scan(np.where(field, hu, -3024))
    mask = mask_of(cut)
    assert (
        mask[LUNG & field].all()
        and not mask[np.hypot(X, Y) > 90.5].any()
        and not mask[abs(Y) > 85].any()
    )
    sct.save(cut.with_data(cut.data + 1000 * field[..., None]), tmp_path / "cut.nii")
    result = cli("translate", trained, tmp_path / "cut.nii", tmp_path / "sct.nii", "--json")
    notes = " ".join(json.loads(result.out)["notes"])
    assert "field of view cuts" in notes and "offset of +10" in notes


@pytest.mark.parametrize("air_hu", [-990, -920])
def test_tissue_that_fades_at_the_fields_edge_stays_and_haze_does_not(air_hu):
    radius = np.hypot(X, Y)
    faded = (X > 0) & (Y < -30) & (radius > 55)
    tissue = 30 - 760 * faded * np.clip((radius - 55) / 25, 0, 1)
    cushion = (RADIUS > 1) & (Y > 0) & (abs(X) < 15)
    mask = mask_of(scan(np.select([radius > 90, TRUNK, cushion], [-3024, tissue, -720], air_hu)))
    assert mask[TRUNK & faded & (radius < 88) & (X > 25)].mean() > 0.95
    assert not mask[RADIUS > 1.08].any()


def test_a_thin_limb_and_a_dark_opened_lung_are_body():
    limb = np.hypot(X + 130, Y) < 12
    assert mask_of(scan(np.where(TRUNK | limb, 30, -1000)))[limb].all()
    field = np.hypot(X, Y) < 90
    mask = mask_of(scan(np.select([~field, LUNG, TRUNK], [-3024, -920, 30], -990)))
    assert mask[LUNG & field].all() and not mask[abs(Y) > 85].any()


def test_computed_masks_match_the_given_ones_of_third_party_scts(public_data):
    folders = list((public_data / "mr-sct").iterdir())
    assert len(folders) == 16
    for folder in folders:
        ours = segment_body(to_axial(sct.load(folder / "sct.nii.gz")))
        given = to_axial(sct.load(folder / "mask.nii.gz")).data > 0
        assert 2 * (ours & given).sum() / (ours.sum() + given.sum()) >= 0.95, folder.name


def test_the_real_couch_is_left_out(public_data, tmp_path):
    unpack(public_data / "dicom/pancreas.tar.xz", tmp_path)
    ct, cbct = sct.load(tmp_path / "ct"), sct.load(tmp_path / "cbct")
    # Only the patient fills long stretches of a row in many rows running; the couch lies behind.
    solid_rows = np.flatnonzero((ct.data[:, :, 4] > -300).sum(0) > 100)
    back = solid_rows[np.flatnonzero(np.diff(solid_rows, append=9999) > 1)[0]] + 8
    assert (ct.data[:, back:] > -500).sum() > 5000
    assert not mask_of(ct)[:, back:].any() and not mask_of(cbct)[:, back:].any()
    assert find_body(cbct).fov.is_truncated and not find_body(ct).fov.is_truncated
