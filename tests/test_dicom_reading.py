import copy

import gdcm
import numpy as np
import pytest
import SimpleITK as sitk
from exports import enhanced, export, instance, series, set_pixels, structure_set, unpack
from geometry import ORDERS, assert_same_in_patient_space, marked_volume, stored_as
from pydicom import dcmwrite, uid
from pydicom.dataset import FileMetaDataset
from scipy.spatial.transform import Rotation

import sct
from sct.preprocessing.itk_images import from_image

VOLUME = marked_volume()


def assert_reads(path, expected=VOLUME, **options):
    assert_same_in_patient_space(sct.load(path, **options), expected)


def test_any_axis_order_or_flip(tmp_path):
    for index, order in enumerate(ORDERS):
        assert_reads(export(series(stored_as(VOLUME, *order)), tmp_path / str(index)))


def test_an_oblique_series(tmp_path):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", (10, -7, 20), degrees=True).as_matrix()
    oblique = sct.Volume(VOLUME.data, turn @ VOLUME.affine)
    assert_reads(export(series(oblique), tmp_path), oblique)


def test_subfolders_copies_and_stray_files(tmp_path):
    slices = series(VOLUME)
    export(slices[:3], tmp_path / "a b/é")
    export(slices[2:], tmp_path / "c")
    localiser = series(stored_as(VOLUME, (0, 2, 1), (1, 1, 1)))[0]
    localiser.update({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]})
    localiser.SeriesInstanceUID = slices[0].SeriesInstanceUID
    dose = copy.deepcopy(slices[0])
    dose.update({"SOPClassUID": uid.RTDoseStorage, "Modality": "RTDOSE"})
    index = instance(uid.MediaStorageDirectoryStorage, None)
    export([localiser, dose, structure_set({}), index], tmp_path)
    (tmp_path / "Thumbs.db").write_bytes(bytes(range(256)))
    (tmp_path / "._IM0.dcm").write_bytes(b"\0\5")
    (tmp_path / "empty").touch()
    assert_reads(tmp_path)


@pytest.mark.parametrize("implicit", [True, False])
def test_no_preamble_or_file_meta_header(implicit, tmp_path):
    for index, dataset in enumerate(series(VOLUME)):
        dataset.file_meta = FileMetaDataset()
        dcmwrite(tmp_path / str(index), dataset, implicit_vr=implicit, little_endian=True)
    assert_reads(tmp_path)


@pytest.mark.parametrize(
    "syntax",
    [
        "ImplicitVRLittleEndian",
        "RLELossless",
        "JPEGLosslessProcess14_1",
        "JPEGLSLossless",
        "JPEG2000Lossless",
    ],
)
def test_transfer_syntaxes(syntax, tmp_path):
    large = VOLUME.with_data(np.tile(VOLUME.data, (6, 7, 1)))
    for file in export(series(large), tmp_path).iterdir():
        reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
        reader.SetFileName(str(file))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer = gdcm.ImageWriter()
        writer.SetFileName(str(file))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    assert (
        sct.load(tmp_path).source.header.file_meta.TransferSyntaxUID != uid.ExplicitVRLittleEndian
    )
    assert_reads(tmp_path, large)


@pytest.mark.parametrize("pack", [list, enhanced])
def test_rescaling_that_differs_per_slice_in_single_and_multi_frame_files(pack, tmp_path):
    slices = series(VOLUME)
    for index, dataset in enumerate(slices):
        dataset.RescaleSlope, dataset.RescaleIntercept = 0.25 * (1 + index % 2), -1000 - index
        stored = (VOLUME.data[:, :, index].T + 1000 + index) / dataset.RescaleSlope
        set_pixels(dataset, stored.astype(np.uint16))
    assert_reads(export(pack(slices[::-1]), tmp_path))


def test_unsigned_padding_is_air_and_not_metal(tmp_path):
    (dataset,) = series(VOLUME.with_data(VOLUME.data[:, :, :1]))
    set_pixels(dataset, np.full((10, 12), 63536, np.uint16))
    dataset.add_new("PixelPaddingValue", "US", 63536)
    volume = sct.load(export([dataset], tmp_path) / "IM0")
    assert volume.data.shape == (12, 10, 1) and (volume.data == -1000).all()


def test_positions_rounded_to_a_tenth_of_a_millimetre(tmp_path):
    slices = series(VOLUME)
    for index, dataset in enumerate(slices):
        dataset.ImagePositionPatient[2] = round(index * 0.625 + 0.03, 1)
    assert sct.load(export(slices, tmp_path)).spacing_mm[2] == pytest.approx(0.625, abs=0.02)


def shift(slices, axis, amounts):
    for dataset, amount in zip(slices, amounts, strict=True):
        dataset.ImagePositionPatient[axis] += amount
    return slices


def changed(slices, **values):
    slices[-1].update(values)
    return slices


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s[:2] + s[4:], "missing.*113 mm to 122 mm"),
        (lambda s: shift(s, 2, [0, 0, -3, -3, -3, -3]), "one position: 113 mm"),
        (lambda s: shift(s, 1, np.arange(6) * 9), "shift by 45.0 mm"),
        (lambda s: changed(s, PixelSpacing=[1, 1]), "differ in size, pixel spacing"),
        (lambda s: changed(s, ImagePositionPatient=None), r"IM\d is damaged"),
        (lambda s: changed(s, PhotometricInterpretation="RGB"), "picture"),
        (lambda s: changed(s[:1], Rows=60000, Columns=60000), r"2\^31"),
    ],
)
def test_what_cannot_be_placed_is_refused_with_the_cause(spoil, cause, tmp_path):
    with pytest.raises(sct.InputError, match=cause):
        sct.load(export(spoil(series(VOLUME)), tmp_path))


def test_a_last_slice_that_is_cut_short_anywhere_is_never_dropped(tmp_path):
    slices = series(VOLUME)
    export(slices[:-1], tmp_path)
    last = tmp_path / "last.dcm"
    dcmwrite(last, slices[-1], enforce_file_format=True)
    whole = last.read_bytes()
    for length in range(0, len(whole), 7):
        last.write_bytes(whole[:length])
        with pytest.raises(sct.InputError, match=r"last\.dcm is damaged"):
            sct.load(tmp_path)


def test_several_series_are_listed_without_the_patient_and_one_can_be_picked(tmp_path):
    other = series(VOLUME.with_data(VOLUME.data // 2), SeriesNumber=2, SeriesDescription="other")
    export(series(VOLUME), tmp_path)
    export(other, tmp_path, "B")
    with pytest.raises(sct.InputError, match=r"(?s)--series.*number 2: CT, 6 files, 'other'") as e:
        sct.load(tmp_path)
    assert "Müller" not in str(e.value) + repr(sct.load(tmp_path, series=1))
    assert_reads(tmp_path, series=1)
    assert_reads(tmp_path, VOLUME.with_data(VOLUME.data // 2), series=other[0].SeriesInstanceUID)
    with pytest.raises(sct.InputError, match="no series 3"):
        sct.load(tmp_path, series=3)


def test_a_picture_is_refused(tmp_path):
    sitk.WriteImage(sitk.Image(8, 8, sitk.sitkUInt8), tmp_path / "scan.png")
    with pytest.raises(sct.InputError, match=r"scan\.png.*picture"):
        sct.load(tmp_path / "scan.png")


@pytest.mark.parametrize("archive", ["pancreas", "varian-catphan"])
def test_real_exports_read_as_in_itk(archive, public_data, tmp_path):
    folder = unpack(public_data / f"dicom/{archive}.tar.xz", tmp_path) / "cbct"
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    assert_reads(folder, from_image(image))


def square(low, high, z):
    return [(low, 40 + low, z), (high, 40 + low, z), (high, 40 + high, z), (low, 40 + high, z)]


def test_a_body_contour_keeps_its_holes_on_any_grid(tmp_path):
    contours = [square(*sides, z) for z in (113, 116) for sides in ((-19.2, -4.2), (-15.2, -9.2))]
    shifted = [np.add(contour, [0, 15, 0]) for contour in contours]
    structures = {"Lung": ("ORGAN", shifted[1::2]), "Körper": ("EXTERNAL", shifted)}
    rtstruct = export([structure_set(structures)], tmp_path)
    fine = sct.Volume(np.zeros((12, 10, 18)), VOLUME.affine @ np.diag([1, 1, 1 / 3, 1]))
    for grid in (VOLUME, stored_as(VOLUME, (2, 0, 1), (-1, 1, -1)), fine):
        indices = np.indices(grid.data.shape).reshape(3, -1)
        x, y, z = (grid.affine[:3, :3] @ indices + grid.affine[:3, 3:]) * [[-1], [-1], [1]]

        def within(low, high, x=x, y=y - 55, z=z):
            return (x >= low) & (x < high) & (y >= low) & (y < high) & (abs(z - 114.5) < 3)

        body, lung = (sct.load_mask(rtstruct, grid, name).data.ravel() for name in (None, "lung"))
        assert lung.any()
        np.testing.assert_array_equal(lung, within(-15.2, -9.2))
        np.testing.assert_array_equal(body, within(-19.2, -4.2) & ~lung)


def test_a_contour_from_another_frame_or_no_body_contour_is_refused(tmp_path):
    grid = sct.load(export(series(VOLUME), tmp_path / "ct"))
    drawn = ("ORGAN", [square(-19, -4, 113)])
    with pytest.raises(sct.InputError, match="another frame of reference"):
        sct.load_mask(export([structure_set({"BODY": drawn}, "9.9")], tmp_path / "a"), grid)
    with pytest.raises(sct.InputError, match="structures: 'Liver'"):
        sct.load_mask(export([structure_set({"Liver": drawn})], tmp_path / "b"), grid)


def test_a_real_bowel_contour_lies_on_soft_tissue(public_data, tmp_path):
    unpack(public_data / "dicom/pancreas.tar.xz", tmp_path)
    ct = sct.load(tmp_path / "ct")
    bowel = sct.load_mask(tmp_path / "rtstruct", ct, "Bowel_sm_planCT").data
    assert bowel.sum() > 1000 and -50 < np.median(ct.data[bowel]) < 150
