import gzip
import re

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from geometry import ORDERS, assert_same_in_patient_space, marked_volume, marker_mm, stored_as

import sct
from sct.io.files import atomic
from sct.io.outputs import validate_output_path

SUFFIXES = [".nii", ".nii.gz", ".mha", ".mhd", ".nrrd"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_keeps_hu_and_position_as_itk_reads_them(suffix, tmp_path):
    path = tmp_path / f"é patient{suffix}"
    for order in ORDERS[::7]:
        volume = stored_as(marked_volume(), *order)
        sct.save(volume, path)
        assert_same_in_patient_space(sct.load(path), marked_volume())
        image, lps = sitk.ReadImage(path), marker_mm(volume) * [-1, -1, 1]
        assert image[image.TransformPhysicalPointToIndex(lps.tolist())] == volume.data.max()


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("damage", ["cut", "flipped bits", "empty", "text"])
def test_damage_is_refused_and_nothing_else_is_printed(suffix, damage, tmp_path, capfd):
    path = tmp_path / f"scan{suffix}"
    sct.save(marked_volume(), path)
    whole = path.read_bytes()
    flipped = whole[:-200] + bytes([whole[-200] ^ 0x10]) + whole[-199:]
    damaged = {"cut": whole[:-300], "flipped bits": flipped, "empty": b"", "text": b"hello\n" * 99}
    path.write_bytes(damaged[damage])
    with pytest.raises(sct.InputError, match=r"scan.*damaged"):
        sct.load(path)
    assert capfd.readouterr().err == ""


def write_nifti(path, data, change=lambda image: None):
    image = nib.Nifti1Image(data, marked_volume().affine)
    change(image)
    nib.save(image, path)
    return path


def test_nifti_scaling_and_units(tmp_path):
    def change(image):
        image.header.set_slope_inter(2, -1024)
        image.header.set_xyzt_units("meter")

    volume = sct.load(write_nifti(tmp_path / "a.nii", np.full((3, 3, 3), 600, "u2"), change))
    assert volume.data[0, 0, 0] == 176
    np.testing.assert_allclose(volume.spacing_mm, [1500, 2000, 3000])


@pytest.mark.parametrize("shape", [(5, 4, 3, 1), (5, 4, 1), (5, 4)])
def test_axes_of_length_one(shape, tmp_path):
    volume = sct.load(write_nifti(tmp_path / "a.nii", np.zeros(shape, "i2")))
    assert volume.data.shape == (*shape, 1)[:3]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.full((3, 3, 3), np.nan, "f4"), "NaN"),
        (np.full((3, 3, 3), np.inf, "f4"), "infinite"),
        (np.zeros((3, 3, 3, 2), "f4"), "4D"),
        (np.zeros((3, 3, 3), "c8"), "complex"),
    ],
)
def test_what_is_not_a_volume_is_refused(data, cause, tmp_path):
    with pytest.raises(sct.InputError, match=f"a.nii.*{cause}"):
        sct.load(write_nifti(tmp_path / "a.nii", data))


def test_qform_and_sform_must_agree_unless_one_is_unset(tmp_path):
    volume = marked_volume()
    mirrored = volume.affine * [-1, 1, 1, 1]

    def load(qform_code, sform_code):
        def change(image):
            image.set_qform(mirrored, qform_code)
            image.set_sform(volume.affine, sform_code)

        return sct.load(write_nifti(tmp_path / "a.nii", volume.data, change))

    np.testing.assert_allclose(load(0, 1).affine, volume.affine)
    np.testing.assert_allclose(load(1, 0).affine, mirrored, atol=1e-5)
    with pytest.raises(sct.InputError, match="disagree"):
        load(1, 1)
    with pytest.raises(sct.InputError, match="orientation is unknown"):
        load(0, 0)


def test_a_huge_header_is_refused_before_any_allocation(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for name in ("a.nii.gz", "a.mha"):
        with pytest.raises(sct.InputError, match=r"2\^31"):
            sct.load(tmp_path / name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "result").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "result") as staged:
        staged.write_text("half")
        raise OSError("disk full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"result": "old"}


@pytest.mark.parametrize(
    ("suffix", "field"),
    [(".mha", "TransformMatrix"), (".mhd", "ElementSpacing"), (".nrrd", "space")],
)
def test_a_header_with_no_geometry_is_not_guessed(suffix, field, tmp_path):
    sct.save(marked_volume(), path := tmp_path / f"a{suffix}")
    path.write_bytes(re.sub(rf"(?m)^{field}.*\n".encode(), b"", path.read_bytes()))
    with pytest.raises(sct.InputError, match=f"has no {field}"):
        sct.load(path)


def test_a_headers_data_file_is_not_overwritten(tmp_path):
    (tmp_path / "a.raw").write_bytes(b"voxels")
    with pytest.raises(sct.InputError, match=r"a\.raw: already exists"):
        validate_output_path(tmp_path / "a.mhd", force=False)
