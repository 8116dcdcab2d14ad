"""One scan gives one result, whatever offset, padding and interpolation it was stored with."""

import numpy as np
import pytest
from anatomy import (
    RADIUS,
    X,
    Y,
    create_ellipse,
    create_scan,
    create_slice,
    get_codes,
    interpolate_scan,
    store_scan,
)
from exports import unpack
from scipy import ndimage

import sct
from sct.imaging.inspection import inspect_scan
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.imaging.scan import find_body
from sct.preprocessing.geometry import onto_grid

# Each anatomy, its FOV radius in mm, and whether that truncates it.
SCANS = [
    ("head", 130, False),
    ("thorax", 195, False),
    ("thorax", 130, True),
    ("pelvis", 195, False),
    ("pelvis", 130, True),
    ("catphan", 195, False),
]


def analyze_scan(scan):
    body = find_body(scan)
    codes = get_codes(inspect_scan(scan, body, "cbct", has_given_mask=False))
    return onto_grid(body.image, scan).data, codes


def draw_storage(rng):
    offset = rng.choice([1000, 1024, 2000, rng.integers(-200, 700)])
    return offset, rng.choice([-3024, -2000, -1024, -1000, -999, 0, offset - 1000])


@pytest.mark.parametrize("is_clipped", [True, False])
@pytest.mark.parametrize(("name", "radius_mm", "is_truncated"), SCANS)
def test_network_input_is_invariant_to_storage(name, radius_mm, is_truncated, is_clipped):
    rng = np.random.default_rng([radius_mm, len(name), is_clipped])
    scan = create_scan(create_slice(name, lung_hu=-660), slice_count=3, is_clipped=is_clipped)
    expected, codes = analyze_scan(store_scan(scan, radius_mm))
    assert ("fov_truncation" in codes) == is_truncated
    assert abs(np.median(expected[scan.data > -200]) - np.median(scan.data[scan.data > -200])) < 150
    for offset, padding in [
        (0, -999),
        (0, 0),
        (1000, -1000),
        *(draw_storage(rng) for _ in range(6)),
    ]:
        stored = store_scan(scan, radius_mm, offset, padding)
        hu, actual_codes = analyze_scan(stored)
        # A tissue voxel at the edge of the FOV may have the padding's value.
        assert np.mean(abs(hu - expected) > 1) < 5e-4, (offset, padding)
        assert actual_codes == codes, (offset, padding)
        order = rng.choice([1, 3])
        if order == 3 and padding - offset > -520:
            with pytest.raises(sct.InputError, match="value of tissue"):
                find_body(interpolate_scan(stored, order))
            continue
        hu, actual_codes = analyze_scan(interpolate_scan(stored, order))
        tissue = ndimage.binary_erosion(abs(expected) < 150, np.ones((7, 7, 1)))
        assert abs(np.median((hu - expected)[tissue])) <= 8, (offset, padding, order)
        assert actual_codes - {"dense_matter_excluded"} == codes, (offset, padding, order)


@pytest.mark.xdist_group("unet")
@pytest.mark.parametrize(("name", "radius_mm"), [scan[:2] for scan in SCANS[::2] + SCANS[-1:]])
def test_sct_and_findings_are_invariant_to_storage(name, radius_mm, site):
    model = sct.load_model(site / "runs/model")
    scan = create_scan(create_slice(name), slice_count=3)
    expected = sct.translate(model, store_scan(scan, radius_mm))
    for offset, padding in [(1024, 24), (450, -3024), (2000, 0)]:
        actual = sct.translate(model, store_scan(scan, radius_mm, offset, padding))
        np.testing.assert_allclose(actual.data, expected.data, atol=0.01)
        codes = get_codes(expected.provenance.findings) | {"intensity_offset"}
        assert get_codes(actual.provenance.findings) == codes


def test_real_scans_are_invariant_to_storage(public_data, tmp_path):
    archives = ("pancreas", "varian-catphan")
    paths = [unpack(public_data / f"dicom/{n}.tar.xz", tmp_path / n) / "cbct" for n in archives]
    paths += sorted(public_data.glob("cbct-*/*/cbct.nii.gz"))
    for path in paths:
        scan = sct.load(path)
        middle = scan.data.shape[2] // 2
        scan = scan.with_data(scan.data[..., middle - 4 : middle + 4])
        expected, codes = analyze_scan(scan)
        assert ("fov_truncation" in codes) == ("pancreas" in str(path)), path
        padding = ~find_body(scan).fov.mask[4].T & (scan.data.max(2) == scan.data.min())
        for offset, value in [(1024, None), (300, -3024), (0, scan.data.min() + 1)]:
            stored = scan.data + offset
            stored[padding] = value or stored.min()
            hu, actual_codes = analyze_scan(scan.with_data(stored))
            assert np.mean(abs(hu - expected) > 1) < 1e-4 and actual_codes == codes, (path, offset)
        hu, actual_codes = analyze_scan(interpolate_scan(scan, order=3))
        assert ("fov_truncation" in actual_codes) == ("fov_truncation" in codes), path
        assert abs(np.median(hu[expected > -400]) - np.median(expected[expected > -400])) < 15, path


@pytest.mark.parametrize("lung_hu", [-850, -660, -520])
def test_lung_does_not_set_the_soft_tissue_level(lung_hu):
    hu = create_scan(create_slice("thorax", lung_hu)).data
    assert np.mean(abs(hu - lung_hu) < 50) > np.mean(abs(hu) < 100)
    assert abs(estimate_soft_tissue_hu(hu)) < 35


def test_truncation_in_three_of_thirty_slices():
    planes = [create_slice("head")] * 27 + [create_slice("pelvis")] * 3
    for is_clipped in (True, False):
        scan = store_scan(create_scan(np.stack(planes, -1), is_clipped=is_clipped), 130)
        assert np.flatnonzero(find_body(scan).fov.truncated_slices).tolist() == [27, 28, 29]


@pytest.mark.parametrize("noise_hu", [0, 12])
def test_cylindrical_phantom_in_clipped_air_is_not_truncated(noise_hu):
    plane = create_slice("catphan")
    scan = create_scan(plane, noise_hu=noise_hu)
    body = find_body(scan.with_data(np.where(RADIUS[..., None] < 104, scan.data, -1000)))
    assert not body.fov.is_truncated and body.fov.mask.all()
    # A field of view of that size inside a uniform body is a truncation.
    uniform = create_scan(np.where(create_ellipse(180, 150), 0, -1000), noise_hu=noise_hu)
    assert find_body(store_scan(uniform, 100)).fov.is_truncated


@pytest.mark.parametrize(("degrees", "distance_mm"), [(0, 130), (2, 130), (183, 120), (90, 70)])
def test_straight_cut_inside_padding_is_a_truncation(degrees, distance_mm):
    scan = create_scan(create_slice("pelvis"))
    beyond = X * np.cos(np.radians(degrees)) + Y * np.sin(np.radians(degrees)) - distance_mm
    fov = find_body(
        scan.with_data(np.where(beyond[..., None] > 0, -1000, scan.data)), kind="ct"
    ).fov
    assert fov.truncated_slices.all() and not fov.mask[:, beyond.T > 4].any()


def test_ct_keeps_its_values_where_air_is_not_at_minus_1000():
    scan = create_scan(create_slice("head"), is_clipped=False)
    shifted = scan.with_data(scan.data + 20)
    assert find_body(shifted, kind="ct").offset == 0
    assert find_body(shifted).offset == pytest.approx(20, abs=1)
    assert find_body(scan.with_data(scan.data + 400), kind="ct").offset == pytest.approx(400, abs=1)


@pytest.mark.parametrize(("offset", "padding"), [(0, -1000), (0, -3024), (1000, 0), (1000, -1000)])
def test_real_lung_in_a_narrow_fov_is_not_taken_for_air(offset, padding, public_data):
    for name, first in (("cbct-real/2ABC137/cbct", 50), ("thorax-ct/4DLung-113/ct", 44)):
        scan = sct.load(public_data / f"{name}.nii.gz")
        hu = np.maximum(scan.data[..., first : first + 24 : 3], -1000)
        x, y = (np.indices(hu.shape)[axis] - (hu.shape[axis] - 1) / 2 for axis in (0, 1))
        for radius_mm in (115, 130):
            inside = np.hypot(x, y) * scan.spacing_mm[0] < radius_mm
            body = find_body(scan.with_data(np.where(inside, hu + offset, padding)))
            assert body.offset == pytest.approx(offset, abs=5), (name, radius_mm)


def test_clipped_air_at_zero_is_not_taken_for_soft_tissue():
    # Too little of a body to confirm the offset of +1000, in padding that suggests none.
    scan = create_scan(np.where(create_ellipse(60, 15), 0, -1000))
    with pytest.raises(sct.InputError, match="not HU"):
        find_body(store_scan(scan, 75, offset=1000, padding=-1000))
