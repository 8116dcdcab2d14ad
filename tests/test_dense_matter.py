"""Bolus, limbs, lung and metal stay in the image, and the couch and the truncation rim do not."""

import numpy as np
import pytest
from anatomy import RADIUS, X, Y, create_ellipse, create_scan, create_slice, get_codes, store_scan
from exports import unpack
from scipy import ndimage

import sct
from sct.imaging.inspection import inspect_scan
from sct.imaging.scan import find_body
from sct.preprocessing.geometry import onto_grid

TRUNK = create_ellipse(140, 90)
COUCH = (abs(X) < 170) & ((abs(Y - 92) < 2) | (abs(Y - 130) < 2))
RAILS = (abs(abs(X) - 160) < 10) & (abs(Y - 110) < 18)
HOLLOW = create_ellipse(40, 25, 0, -90)
ADDITIONS = {
    "bolus with a gap": create_ellipse(152, 102)
    & ~create_ellipse(142, 92)
    & (Y < 0)
    & (abs(X) < 50),
    "bolus over a hollow": (abs(Y + 88) < 3) & (abs(X) < 60),
    "wide bolus": (abs(Y + 93) < 3) & (abs(X) < 150),
    "hand": create_ellipse(35, 9, 20, -125),
    "arm on the couch": create_ellipse(22, 25, 168, 65),
}


def compute_mask(scan, mask=None):
    body = find_body(scan, mask)
    return body.mask_on(scan), inspect_scan(scan, body, "cbct", has_given_mask=mask is not None)


@pytest.mark.parametrize("name", ADDITIONS)
def test_dense_matter_is_kept_and_the_couch_is_reported(name):
    trunk = TRUNK & ~HOLLOW if "hollow" in name else TRUNK
    plane = np.select([trunk | ADDITIONS[name], COUCH | RAILS], [20, 300], -1000)
    mask, findings = compute_mask(create_scan(plane))
    assert mask[trunk | ADDITIONS[name]].mean() > 0.999 and mask[ADDITIONS[name]].mean() > 0.98
    assert not mask[Y > 96].any() and not mask[COUCH & (abs(X) > 60) & (X < 140)].any()
    (finding,) = findings
    expected_cm3 = (COUCH | RAILS).sum() * 4 * 24 / 1000
    assert finding.code == "dense_matter_excluded"
    assert float(finding.message.split()[0]) == pytest.approx(expected_cm3, rel=0.15)


@pytest.mark.parametrize("rotations", [1, 2, 3])
def test_couch_is_excluded_for_a_prone_or_lateral_patient(rotations):
    plane = np.select([TRUNK, COUCH | RAILS], [20, 300], -1000)
    mask = np.rot90(compute_mask(create_scan(np.rot90(plane, rotations)))[0], -rotations)
    assert mask[TRUNK].mean() > 0.999 and not mask[Y > 96].any()


@pytest.mark.parametrize("lung_hu", [-1000, -800])
def test_lung_behind_a_10_mm_wall_is_body(lung_hu):
    layers = [create_ellipse(35, 30), create_ellipse(150, 100), create_ellipse(160, 110)]
    mask, _ = compute_mask(create_scan(np.select(layers, [40, lung_hu, 20], -1000)))
    assert mask[layers[-1]].all()


def test_real_couch_leaves_no_fragment(public_data, tmp_path):
    ct = sct.load(unpack(public_data / "dicom/pancreas-full.tar.xz", tmp_path) / "ct")
    image = onto_grid(find_body(ct, kind="ct").image, ct).data
    # The couch top begins at row 376.
    assert (ct.data[:, 377:] > -400).sum() > 100_000
    assert (image[:, 377:] > -400).sum() < 100


@pytest.mark.parametrize("omission", ["slices", "lungs", "shift", "nothing"])
def test_given_mask_that_omits_anatomy_needs_review(omission):
    plane = create_slice("thorax")
    scan = create_scan(plane, slice_count=16)
    body = np.repeat((plane > -1000)[..., None], 16, 2)
    given = {
        "slices": body & (np.arange(16) < 4),
        "lungs": body & (plane > -500)[..., None],
        "shift": np.roll(body, 4, 0),
        "nothing": body,
    }[omission]
    _, findings = compute_mask(scan, scan.with_data(given))
    omitted = [each for each in findings if each.code == "mask_omits_body"]
    if omission == "nothing":
        assert not get_codes(findings, ["review"])
    else:
        expected_cm3 = (body & ~given).sum() * 12 / 1000
        assert omitted[0].severity == "review"
        assert 0.4 * expected_cm3 < float(omitted[0].message.split()[4]) <= 1.05 * expected_cm3


@pytest.mark.parametrize(("saturation", "offset"), [(3071, 0), (2976, 0), (3071, 1000), (9000, 0)])
def test_saturated_metal_is_kept_and_flagged(saturation, offset, trained):
    implant = create_ellipse(10, 10, 30, 20)
    scan = create_scan(np.where(implant, 12000, create_slice("head")), slice_count=2)
    scan = scan.with_data(np.minimum(scan.data + offset, saturation))
    result = sct.translate(sct.load_model(trained), scan)
    assert (result.data[scan.data == saturation] == saturation - offset).all()
    assert "metal" in get_codes(result.provenance.findings, ["review"])


def test_truncation_rim_is_tissue_and_bone_at_the_edge_is_not():
    rib = create_ellipse(7, 7, -124, -20)
    rim = np.where((Y > 0) & (X > 40), 4000 * np.exp(np.minimum(RADIUS - 130, 0) / 4), 0)
    plane = np.where(create_ellipse(180, 150), 20, -1000) + rim + 900 * rib
    scan = store_scan(create_scan(plane), 130)
    body = find_body(scan)
    hu = onto_grid(body.image, scan).data
    assert hu[rim > 300].max() < 300 and hu[rib].max() > 800
    assert "metal" not in get_codes(inspect_scan(scan, body, "cbct", has_given_mask=False))


def test_real_truncation_rim_is_not_metal(public_data):
    scan = sct.load(public_data / "pancreas/fraction-07/cbct.nii.gz")
    hu = onto_grid(find_body(scan).image, scan).data
    edge = np.hypot(*(np.indices(hu.shape[:2]) - np.array([124, 118])[:, None, None])) > 105
    assert (scan.data[edge] > 1500).sum() > 5000 and (hu[edge] > 1500).sum() < 100


@pytest.mark.parametrize("degrees", [-4, 3])
def test_rolled_couch_takes_none_of_the_patient(degrees):
    def rotate(plane):
        return ndimage.rotate(plane.astype(float), degrees, reshape=False, order=1, mode="nearest")

    trunk = create_ellipse(150, 130) & (Y < 90)
    mask, _ = compute_mask(create_scan(rotate(np.select([trunk, COUCH], [20, 300], -1000))))
    assert mask[rotate(trunk & (Y < 88)) > 0.9].all() and not mask[rotate(Y > 98) > 0.5].any()


@pytest.mark.parametrize("shift_mm", [35, 40, 50])
def test_skull_at_the_edge_of_the_fov_is_not_a_rim(shift_mm):
    scan = store_scan(create_scan(np.roll(create_slice("head"), shift_mm // 2, 1)), 125)
    body = find_body(scan)
    assert body.fov.is_truncated
    np.testing.assert_array_equal(onto_grid(body.image, scan).data > 500, scan.data > 500)
