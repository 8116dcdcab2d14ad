import os
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from conftest import assert_refused
from exports import FRAME, STUDY, export, series, unpack
from geometry import ORDERS, assert_same_in_patient_space, marked_volume, stored_as
from pydicom import dcmread, uid

import sct
from sct.io.dicom import series_writer
from sct.preprocessing.itk_images import from_image

VOLUME = marked_volume()


def headers(folder):
    return [dcmread(file) for file in sorted(folder.iterdir())]


def tool(name, *args):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"needs {name}, from Debian's dicom3tools or dcm2niix")
    result = subprocess.run([name, *args], capture_output=True, text=True, errors="replace")
    return (result.stdout + result.stderr).splitlines()


def assert_valid(folder):
    files = sorted(folder.iterdir())
    lines = [line for file in files for line in tool("dciodvfy", file)] + tool("dcentvfy", *files)
    assert lines.count("CTImage") == len(files)
    # The validator is older than SyntheticData.
    assert not [line for line in lines if "Error" in line and "(0x0008,0x001c)" not in line]


def test_itk_reads_every_stored_order_back_in_place_as_axial_slices(tmp_path):
    for order in ORDERS:
        stored = stored_as(VOLUME, *order)
        for volume in (stored, sct.load(export(series(stored), tmp_path / f"in{order}"))):
            sct.save(volume, tmp_path / "out")
            names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "out"))
            assert len(names) == VOLUME.data.shape[2]
            assert_same_in_patient_space(from_image(sitk.ReadImage(names)), VOLUME)


def test_a_series_keeps_its_sources_identity_and_nothing_else(tmp_path):
    feet_first = series(stored_as(VOLUME, (0, 1, 2), (-1, 1, -1)), PatientPosition="FFS")
    volume = sct.load(export(feet_first, tmp_path / "in"))
    sct.save(volume, tmp_path / "a")
    sct.save(volume, tmp_path / "b", {"Manufacturer": "Ünknown", "KVP": "120"})
    first, second = headers(tmp_path / "a"), headers(tmp_path / "b")
    for made, source in zip(first, feet_first, strict=True):
        assert (made.StudyInstanceUID, made.FrameOfReferenceUID) == (STUDY, FRAME)
        assert (made.PatientName, made.PatientID, made.PatientPosition) == (
            "Müller^Test",
            "P1",
            "FFS",
        )
        assert made.ImagePositionPatient == source.ImagePositionPatient
        assert made.ImageOrientationPatient == source.ImageOrientationPatient
        assert made.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
        assert made.SOPClassUID == uid.CTImageStorage
        assert not made.file_meta.TransferSyntaxUID.is_compressed
        assert (
            made.ImageType == ["DERIVED", "SECONDARY", "AXIAL"] and made[0x0008001C].value == "YES"
        )
        assert made.SeriesDescription == "Synthetic CT, research only"
        assert made.KVP is None and "ConvolutionKernel" not in made
        assert not any(element.is_private for element in made.iterall())
    everything = first + second + feet_first
    assert len({dataset.SOPInstanceUID for dataset in everything}) == len(everything)
    assert len({dataset.SeriesInstanceUID for dataset in everything}) == 3
    assert (second[0].Manufacturer, second[0].KVP) == ("Ünknown", 120)
    assert_valid(tmp_path / "b")


def test_without_a_dicom_source_the_patient_is_anonymous_and_can_be_set(tmp_path):
    awkward = sct.Volume(
        VOLUME.data, VOLUME.affine * [1 / 3, 1 / 7, 1e3 / 997, 1] + np.eye(4, k=3) / 3
    )
    sct.save(awkward, tmp_path / "a")
    sct.save(awkward, tmp_path / "b", {"PatientID": "X7"})
    a, b = headers(tmp_path / "a")[0], headers(tmp_path / "b")[0]
    assert a.PatientName.family_name == "Anonymous" and b.PatientID == "X7"
    assert (
        a.StudyInstanceUID != b.StudyInstanceUID and a.FrameOfReferenceUID != b.FrameOfReferenceUID
    )
    assert_valid(tmp_path / "a")


@pytest.mark.parametrize(
    "tags", [{"PatientID": "other"}, {"KVP": "high"}, {"Manufacturer": "x" * 65}, {"Rows": "3"}]
)
def test_tags_that_would_spoil_a_series_are_refused(tags, tmp_path):
    volume = sct.load(export(series(VOLUME), tmp_path / "in"))
    with pytest.raises(sct.InputError, match=next(iter(tags))):
        sct.save(volume, tmp_path / "out", tags)
    assert not (tmp_path / "out").exists()


def test_a_failure_leaves_no_half_series_and_keeps_the_old_one(tmp_path, monkeypatch):
    sct.save(VOLUME, tmp_path / "old")
    before, write = (
        {file: file.read_bytes() for file in tmp_path.glob("*/*")},
        series_writer.dcmwrite,
    )

    def fill_the_disk(stream, dataset, **options):
        if dataset.InstanceNumber == 4:
            raise OSError("No space left on device")
        write(stream, dataset, **options)

    monkeypatch.setattr(series_writer, "dcmwrite", fill_the_disk)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            sct.save(VOLUME, tmp_path / name)
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*")} == before
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_of_other_files_is_never_replaced(trained, patient, tmp_path, cli):
    source = export(series(patient.cbct), tmp_path / "cbct")
    planning = export(series(patient.ct), tmp_path / "ct")
    assert_refused(cli("translate", trained, source, planning, "--force"), planning, "other files")
    assert len(list(planning.iterdir())) == 8


def test_dicom_and_nifti_give_the_same_sct_and_an_mr_is_refused(trained, patient, tmp_path, cli):
    source = export(series(patient.cbct, intercept=-1000), tmp_path / "in")
    result = cli("translate", trained, source, tmp_path / "out", "--tag", "KVP=120", "--json")
    expected = sct.translate(sct.load_model(trained), patient.cbct)
    assert_same_in_patient_space(sct.load(tmp_path / "out"), expected, atol=0.5)
    assert "Müller" not in result.out + result.err and "1950" not in result.out + result.err
    mr = series(patient.cbct, SOPClassUID=uid.MRImageStorage, Modality="MR")
    assert_refused(
        cli("translate", trained, export(mr, tmp_path / "b"), tmp_path / "c"), "modality MR"
    )


@pytest.mark.parametrize("archive", ["pancreas", "varian-catphan"])
def test_real_exports_go_through_to_dicom(archive, trained, public_data, tmp_path, cli):
    source = unpack(public_data / f"dicom/{archive}.tar.xz", tmp_path / "in") / "cbct"
    assert cli("translate", trained, source, tmp_path / "out").status == 0
    expected = sct.translate(sct.load_model(trained), sct.load(source))
    assert sct.load(tmp_path / "out").shares_grid(expected)
    if archive == "pancreas":
        assert_valid(tmp_path / "out")
        tool("dcm2niix", "-o", tmp_path, "-f", "back", tmp_path / "out")
        assert_same_in_patient_space(sct.load(tmp_path / "back.nii"), expected, atol=0.5)
