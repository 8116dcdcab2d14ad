"""Files as clinics have them: irregular stacks, padding, units, NaN, contours and odd paths."""

import copy
import gzip
import os
import re
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from exports import export, instance, series, set_pixels, structure_set, unpack
from geometry import assert_same_in_patient_space, marked_volume
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate
from scipy.spatial.transform import Rotation

import sct
from sct.volume import transform_points

VOLUME = marked_volume()
LPS = np.array([-1, -1, 1])


def get_points_mm(volume):
    """Return the LPS position of every voxel, as (columns, rows, slices, 3)."""
    return transform_points(volume.affine, np.moveaxis(np.indices(volume.data.shape), 0, -1)) * LPS


def compute_ramp(points_mm):
    return points_mm @ [3, 5, 7]


@pytest.fixture(scope="module")
def cases_directory(public_data, tmp_path_factory):
    return unpack(public_data / "input-cases.tar.xz", tmp_path_factory.mktemp("cases"))


def assert_marker_position(volume):
    tissue = np.median(volume.data[volume.data > volume.data.min() + 100])
    weights = np.maximum(volume.data - (tissue + volume.data.max()) / 2, 0).ravel()
    marker_mm = np.average(get_points_mm(volume).reshape(-1, 3), 0, weights)
    assert np.linalg.norm(marker_mm - [34, -18, 9]) < 1


@pytest.mark.parametrize(
    "name",
    [
        "variable_slice_spacing/ct",
        "gantry_tilt",
        "reference_image_in_series",
        "secondary_capture_with_geometry",
        "multiframe_with_flat_groups",
        "nrrd_space_units/image.nrrd",
        "detached_nrrd_header/image.nhdr",
        "nifti_nan_outside_field/image.nii.gz",
        "qform_rounding/image.nii.gz",
    ],
)
def test_public_case_has_its_marker_in_position(name, cases_directory):
    assert_marker_position(sct.load(cases_directory / name))


@pytest.mark.parametrize(
    "name", ["two_acquisitions_in_one_series", "two_echoes_in_one_series", "enhanced_dixon"]
)
def test_public_case_lists_its_stacks(name, cases_directory):
    with pytest.raises(sct.InputError, match="several stacks") as error:
        sct.load(cases_directory / name)
    first, second = (
        sct.load(cases_directory / name, x) for x in re.findall(r"\n  (\S+):", str(error.value))
    )
    assert first.shares_grid(second) and not np.array_equal(first.data, second.data)
    assert_marker_position(first)


@pytest.mark.parametrize(
    "name",
    [
        "contours_on_other_even_slices",
        "interpolated_planar_contours",
        "contours_on_sagittal_slices",
        "long_contour_as_unknown_vr",
        "rtstruct_with_own_frame_uid",
        "layered_seg_nrrd",
    ],
)
def test_public_case_is_read_as_a_mask(name, cases_directory):
    image = sct.load(next((cases_directory / name).glob("image*")))
    mask = sct.load_mask(next((cases_directory / name).glob("[rm]*")), image).data
    x, y, z = np.moveaxis(get_points_mm(image), -1, 0)
    radius = np.hypot(x / 75, y / 55)
    assert mask[(radius < 0.93) & (abs(z) < 35)].all() and not mask[radius > 1.1].any()


def test_public_segment_cifti_and_extended_hu(cases_directory, tmp_path):
    image = sct.load(cases_directory / "layered_seg_nrrd/image.nrrd")
    target = sct.load_mask(cases_directory / "layered_seg_nrrd/mask.seg.nrrd", image, "target")
    assert np.linalg.norm(get_points_mm(image)[target.data].mean(0) - [34, -18, 9]) < 1
    with pytest.raises(sct.InputError, match="Cifti2Image"):
        sct.load(cases_directory / "cifti_file/image.nii")
    sct.save(metal := sct.load(cases_directory / "extended_hu/cbct"), tmp_path / "out")
    assert metal.data.max() == 40000
    assert_same_in_patient_space(sct.load(tmp_path / "out"), metal)


@pytest.mark.parametrize(
    ("heights", "shear"),
    [([0, 5, 10, 12.5, 15, 17.5], 0), ([0, 3, 6, 12, 15, 18], 0), ([0, 3, 6, 9, 12, 15], 0.3)],
)
def test_irregular_stack_is_resampled_in_patient_space(heights, shear, tmp_path):
    slices = series(VOLUME)
    for dataset, height, points in zip(
        slices, heights, get_points_mm(VOLUME).swapaxes(0, 2), strict=True
    ):
        shift = np.array([0, shear * height, 110 + height - points[0, 0, 2]])
        dataset.ImagePositionPatient = (points[0, 0] + shift).round(4).tolist()
        dataset.RescaleSlope, dataset.RescaleIntercept = 0.1, 0
        set_pixels(dataset, np.rint(10 * compute_ramp(points + shift)).astype(np.uint16))
    volume = sct.load(export(slices, tmp_path))
    interior = np.s_[:, 4:-4] if shear else np.s_[:]
    expected = compute_ramp(get_points_mm(volume))
    np.testing.assert_allclose(volume.data[interior], expected[interior], atol=0.2)
    assert [finding.code for finding in volume.findings] == ["slices_resampled"]


def test_acquisition_number_that_varies_along_one_stack_does_not_split_it(tmp_path):
    slices = series(VOLUME)
    for index, dataset in enumerate(slices):
        dataset.AcquisitionNumber = index // 2
    assert_same_in_patient_space(sct.load(export(slices, tmp_path)), VOLUME)
    echo = copy.deepcopy(slices)
    for dataset in echo:
        dataset.EchoNumbers = 2
        set_pixels(dataset, dataset.pixel_array + 1)
    export(echo, tmp_path, "E")
    assert_same_in_patient_space(sct.load(tmp_path, "1-echo-2"), VOLUME.with_data(VOLUME.data + 1))


@pytest.mark.parametrize(
    ("dtype", "stored", "attributes"),
    [
        ("i2", [-2000, -2000], {"PixelPaddingValue": ("SS", -2000)}),
        ("i2", [-2000, -2000], {"PixelPaddingValue": ("US", 63536)}),
        (
            "u2",
            [63540, 63544],
            {"PixelPaddingValue": ("US", 63536), "PixelPaddingRangeLimit": ("US", 63600)},
        ),
        ("i2", [0, 0], {"PixelPaddingValue": ("SS", 0)}),
    ],
)
def test_declared_padding_is_air(dtype, stored, attributes, tmp_path):
    (dataset,) = series(VOLUME.with_data(VOLUME.data[:, :, :1]), RescaleIntercept=0)
    pixels = np.full((10, 12), 40, dtype)
    pixels[0], pixels[-1], pixels[5, 5] = *stored, 0
    set_pixels(dataset, pixels)
    for keyword, (vr, value) in attributes.items():
        dataset.add_new(keyword, vr, value)
    hu = sct.load(export([dataset], tmp_path)).data[..., 0].T
    assert (hu[[0, -1]] == -1000).all() and (hu[1:-1] == pixels[1:-1]).all()


def test_undeclared_padding_does_not_count_as_error(patient):
    padded = patient.ct.with_data(np.where(patient.mask.data, patient.ct.data, -3024))
    perfect = patient.ct.with_data(np.where(patient.mask.data, patient.ct.data, -1000))
    assert sct.evaluate(perfect, padded)["mae"] == 0


def test_rescale_type_and_codec_are_named(tmp_path):
    with pytest.raises(sct.InputError, match="RescaleType='ED'"):
        sct.load(export(series(VOLUME, RescaleType="ED"), tmp_path / "density"))
    (dataset,) = series(VOLUME.with_data(VOLUME.data[:, :, :1]))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset.update(
        {"BitsStored": 12, "HighBit": 11, "PixelData": encapsulate([b"\xff\xd8\xff\xd9"])}
    )
    with pytest.raises(sct.InputError, match=r"12-bit.*JPEG Extended.*cannot be decoded") as error:
        sct.load(export([dataset], tmp_path / "jpeg"))
    assert "damaged" not in str(error.value)


def test_stray_binary_file_and_screenshot_are_ignored(tmp_path):
    export(series(VOLUME), tmp_path)
    (tmp_path / "index.bin").write_bytes(b"\x02\x00" + bytes(range(256)))
    screenshot = instance(uid.SecondaryCaptureImageStorage, "CT")
    set_pixels(screenshot, np.zeros((4, 4), np.uint16))
    assert_same_in_patient_space(sct.load(export([screenshot], tmp_path, "S")), VOLUME)


@pytest.mark.parametrize(
    ("suffix", "anchor", "field"),
    [
        (".mhd", b"ElementType", b"DistanceUnits = %s\n"),
        (".nrrd", b"kinds", b'space units: "%s" "%s" "%s"\n'),
    ],
)
def test_spatial_unit_is_converted_or_rejected(suffix, anchor, field, tmp_path):
    path = tmp_path / f"scan{suffix}"
    sct.save(sct.Volume(VOLUME.data, np.diag([0.1, 0.1, 0.1, 1]) @ VOLUME.affine), path)
    content = path.read_bytes()
    path.write_bytes(content.replace(anchor, field.replace(b"%s", b"cm") + anchor, 1))
    assert_same_in_patient_space(sct.load(path), VOLUME)
    path.write_bytes(content.replace(anchor, field.replace(b"%s", b"inch") + anchor, 1))
    with pytest.raises(sct.InputError, match="inch"):
        sct.load(path)


def test_nan_is_background_only_around_the_body(patient, tmp_path):
    def load_with_nan(is_nan):
        data = np.where(is_nan, np.nan, patient.ct.data).astype(np.float32)
        nib.save(nib.Nifti1Image(data, patient.ct.affine), tmp_path / "scan.nii")
        return sct.load(tmp_path / "scan.nii")

    outside = (patient.mask.data == 0) | (np.arange(8) == 0)
    np.testing.assert_array_equal(
        load_with_nan(outside).data, np.where(outside, -1000, patient.ct.data)
    )
    for index in (np.s_[18, 16, 4], np.s_[..., 4]):
        inside = np.zeros_like(outside)
        inside[index] = True
        with pytest.raises(sct.InputError, match="inside the image are NaN"):
            load_with_nan(inside)


def test_gzip_with_a_long_tail_is_rejected_without_reading_it(tmp_path):
    sct.save(VOLUME, tmp_path / "scan.nii")
    content = gzip.compress((tmp_path / "scan.nii").read_bytes()) + gzip.compress(bytes(2**24)) * 32
    (tmp_path / "scan.nii.gz").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(sct.InputError, match="follow the voxels"):
        sct.load(tmp_path / "scan.nii.gz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**25


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nii.gz", ".MHA", ".MHD", ".NRRD"])
def test_latin1_path_and_upper_case_suffix(suffix, tmp_path):
    path = tmp_path / os.fsdecode(b"M\xfcller") / (os.fsdecode(b"t\xeate") + suffix)
    sct.save(VOLUME, path)
    assert_same_in_patient_space(sct.load(path), VOLUME)
    assert {file.suffix for file in path.parent.iterdir()} <= {path.suffix, ".raw"}


def create_circle(x, radius, z):
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), radius * np.sin(angles), np.full(64, z)])


def test_contours_fill_any_grid_and_leave_gaps_between_lesions(tmp_path):
    rng = np.random.default_rng(0)
    heights = np.r_[np.arange(-25, -14, 2.5), np.arange(15, 26, 2.5)]
    legs = [create_circle(x, 14, z) for z in heights for x in (-20, 20)]
    path = export([structure_set({"BODY": ("EXTERNAL", legs)})], tmp_path)
    for degrees in [0, 0, 0, 0.1, 0.1, 3, 30, 90]:
        affine = np.eye(4)
        rotation = Rotation.from_rotvec([0, degrees, 0], degrees=True).as_matrix()
        affine[:3, :3] = rotation * rng.choice([1.3, 2, 3.1], 3)
        affine[:3, 3] = rng.uniform(-1, 1, 3) - affine[:3, :3] @ [30, 15, 30]
        grid = sct.Volume(np.zeros((60, 30, 60)), affine)
        x, y, z = np.moveaxis(get_points_mm(grid), -1, 0)
        # The signed distance from the two stacks of discs, which are 12.5 mm long.
        distance = np.maximum(np.hypot(abs(x) - 20, y) - 14, abs(abs(z) - 20) - 6.25)
        mask = sct.load_mask(path, grid).data
        assert mask[distance < -0.05].all() and not mask[distance > 0.05].any(), degrees


def test_oblique_volume_is_written_as_axial_slices(tmp_path):
    affine = np.diag([1.5, 1.5, 2, 1.0])
    affine[:3, :3] = Rotation.from_euler("xz", (8, 5), degrees=True).as_matrix() @ affine[:3, :3]
    grid = sct.Volume(np.zeros((30, 30, 20)), affine)
    sct.save(grid.with_data(compute_ramp(get_points_mm(grid))), tmp_path / "out")
    assert dcmread(tmp_path / "out/sct_0001.dcm").ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    written = sct.load(tmp_path / "out")
    points_mm = get_points_mm(written)
    indices = grid.to_indices(points_mm * LPS)
    inside = ((indices >= 0) & (indices <= np.array(grid.data.shape) - 1)).all(-1)
    assert inside.sum() > 0.85 * grid.data.size
    np.testing.assert_allclose(written.data[inside], compute_ramp(points_mm)[inside], atol=0.51)


def test_fractions_differ_in_date_number_and_description(tmp_path):
    headers = []
    for date in ("20260105", "20260106"):
        source = export(
            series(VOLUME, AcquisitionDate=date, AcquisitionTime="093000"), tmp_path / date
        )
        sct.save(sct.load(source), tmp_path / "out", {"DeviceSerialNumber": "42"})
        headers.append(dcmread(tmp_path / "out/sct_0001.dcm"))
        assert headers[-1].AcquisitionDate == date and date in headers[-1].SeriesDescription
    assert [header.SeriesNumber for header in headers] == [1050930, 1060930]
    assert headers[0].DeviceSerialNumber == "42"


@pytest.mark.parametrize(
    ("heights", "expected"),
    [
        ([10, 12, 14, 24, 34], [10, 12, 14, 24, 34]),
        ([10, 10, 12], [10, 12]),
        ([0, 12, 24, 36], range(0, 42, 2)),
        ([0, 2, 4, 8, 12], range(0, 14, 2)),
    ],
)
def test_gap_between_contour_planes_is_a_spacing_only_if_it_repeats(heights, expected, tmp_path):
    contours = [create_circle(0, 5, z) for z in heights]
    path = export([structure_set({"BODY": ("EXTERNAL", contours)})], tmp_path)
    mask = sct.load_mask(path, sct.Volume(np.zeros((2, 2, 30)), np.diag([1, 1, 2, 1]))).data
    assert (2 * np.flatnonzero(mask[0, 0])).tolist() == list(expected)
