"""The treated position, and the checks that two scans belong together."""

import json
import shutil

import numpy as np
import pydicom
import pytest
from anatomy import get_codes
from conftest import assert_refused, train_args
from exports import FLIP, FRAME, export, item, registration, series, unpack

import sct
from sct.data.cases import find_cases
from sct.data.phantoms import phantom

CT_FRAME = "1.9"


def create_translation(*shift_mm):
    matrix = np.eye(4)
    matrix[:3, 3] = shift_mm
    return matrix


def move_scan(scan, lps_matrix):
    return sct.Volume(scan.data, FLIP @ lps_matrix @ FLIP @ scan.affine)


@pytest.fixture(scope="module")
def phantom_pair():
    return phantom((56, 56, 16), np.random.default_rng(3))[:2]


@pytest.fixture
def run_prepare(cli, tmp_path):
    def run_command(*flags):
        paths = (tmp_path / name for name in ("cbct", "ct", "out/pair"))
        result = cli("prepare", *paths, "--json", "--force", *flags)
        result.json = json.loads(result.out or "null")
        return result

    return run_command


def test_shared_frame_is_the_alignment_and_a_bone_match_is_a_finding(
    phantom_pair, run_prepare, tmp_path
):
    export(series(phantom_pair[0]), tmp_path / "cbct")
    export(series(move_scan(phantom_pair[1], create_translation(9, -8, 6))), tmp_path / "ct")
    for flags, source in [((), "frame_of_reference"), (("--registration=none",), "none")]:
        record = run_prepare(*flags).json
        assert record["registration"]["source"] == source
        np.testing.assert_array_equal(record["registration"]["matrix"], np.eye(4))
        (finding,) = record["findings"]
        assert (finding["code"], finding["severity"]) == ("bone_match_differs", "info")
        assert float(finding["message"].split(" by ")[1].split()[0]) == pytest.approx(13.5, abs=1)
    bone = run_prepare("--registration=bone").json["registration"]
    assert bone["source"] == "bone"
    np.testing.assert_allclose(bone["translation_mm"], [9, -8, 6], atol=1)
    np.testing.assert_allclose(bone["rotation_degrees"], 0, atol=0.5)


@pytest.mark.parametrize("directory", ["cbct", "ct", "reg", "."])
def test_clinical_match_is_used_where_it_differs_from_bone(
    directory, phantom_pair, run_prepare, tmp_path
):
    export(series(phantom_pair[0]), tmp_path / "cbct")
    ct = move_scan(phantom_pair[1], create_translation(40, -25, 60))
    export(series(ct, FrameOfReferenceUID=CT_FRAME), tmp_path / "ct")
    clinical = create_translation(45, -25, 60)
    export([registration(CT_FRAME, {FRAME: clinical})], tmp_path / directory, "REG")
    record = run_prepare().json
    assert record["registration"]["source"] == "registration_object"
    np.testing.assert_allclose(record["registration"]["matrix"], clinical)
    assert get_codes(record["findings"]) == {"bone_match_differs"}


@pytest.mark.parametrize("cbct_frame", [CT_FRAME, FRAME])
def test_registration_of_other_images_is_ignored(cbct_frame, phantom_pair, run_prepare, tmp_path):
    export(series(phantom_pair[0], FrameOfReferenceUID=cbct_frame), tmp_path / "cbct")
    export(series(phantom_pair[1], FrameOfReferenceUID=CT_FRAME), tmp_path / "ct")
    other = registration(CT_FRAME, {CT_FRAME: np.eye(4), FRAME: create_translation(20, 0, 0)})
    other.RegistrationSequence[1].ReferencedImageSequence = [item(ReferencedSOPInstanceUID="1.77")]
    export([other], tmp_path / "cbct", "REG")
    record = run_prepare().json
    assert get_codes(record["findings"]) - {"no_clinical_match"} == {"registration_ignored"}
    np.testing.assert_allclose(record["registration"]["translation_mm"], 0, atol=1)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"PatientName": "Other^Name", "PatientBirthDate": "19600202"}, "PatientBirthDate"),
        ({"PatientName": "Other^Name", "PatientBirthDate": ""}, "PatientName"),
        ({"PatientName": "MULLER^TEST^^^"}, None),
    ],
)
def test_patient_identity_is_checked(attributes, message, phantom_pair, run_prepare, tmp_path):
    export(series(phantom_pair[0]), tmp_path / "cbct")
    export(series(phantom_pair[1], **attributes), tmp_path / "ct")
    result = run_prepare()
    if message:
        assert_refused(result, "different patients", message)
        assert "Other" not in result.err and "1960" not in result.err
    else:
        assert result.json["findings"] == []


def test_mirrored_real_head_is_rejected(public_data, run_prepare, tmp_path):
    cbct, ct = (sct.load(public_data / f"cbct-real/2HNA070/{n}.nii.gz") for n in ("cbct", "ct"))
    cbct, ct = (
        sct.Volume(v.data[::2, ::2, 50:], v.affine @ np.diag([2, 2, 1, 1])) for v in (cbct, ct)
    )
    export(series(cbct), tmp_path / "cbct")
    export(series(ct), tmp_path / "ct")
    assert run_prepare().status == 0
    export(series(ct.with_data(ct.data[::-1])), tmp_path / "ct")
    for flags in ((), ("--registration=bone",)):
        assert_refused(run_prepare(*flags), "mirrored")


def test_anatomy_that_does_not_match_needs_review(phantom_pair, run_prepare, tmp_path):
    export(series(phantom_pair[0]), tmp_path / "cbct")
    noise = np.random.default_rng(0).normal(0, 50, phantom_pair[1].data.shape)
    export(
        series(phantom_pair[1].with_data(np.where(phantom_pair[1].data > -999, noise, -1000))),
        tmp_path / "ct",
    )
    assert get_codes(run_prepare().json["findings"], ["review"]) == {"anatomy_unconfirmed"}


@pytest.mark.parametrize("name", ["sct.nii.gz", "sct.mha", "sct"])
def test_own_sct_is_neither_a_cbct_nor_a_planning_ct(name, phantom_pair, trained, cli, tmp_path):
    cbct, result = export(series(phantom_pair[0]), tmp_path / "cbct"), tmp_path / name
    assert cli("translate", trained, cbct, result).status == 0
    output = tmp_path / "again.nii"
    assert_refused(cli("translate", trained, result, output), "synthetic CT that sct wrote")
    assert_refused(cli("translate", trained, cbct, output, "--planning-ct", result), "synthetic CT")


def test_rigid_object_reproduces_its_resampled_series(public_data, cli, tmp_path):
    root = unpack(public_data / "dicom/registration-objects.tar.xz", tmp_path / "in")
    result = cli(
        "prepare", root / "rect-centered", root / "rect-offset", tmp_path / "out", "--json"
    )
    assert json.loads(result.out)["registration"]["source"] == "registration_object"
    actual, expected = (
        sct.load(tmp_path / "out/ct.nii.gz"),
        sct.load(root / "rect-offset-resampled"),
    )
    assert actual.shares_grid(expected)
    assert abs(actual.data - expected.data).mean() < 1
    assert abs(sct.load(root / "rect-offset").data - expected.data).mean() > 50


def test_scoring_applies_the_registration_or_rejects_the_pair(phantom_pair, cli, tmp_path):
    shift = create_translation(20, -15, 6)
    perfect = export(series(phantom_pair[1]), tmp_path / "sct")
    ct = export(
        series(move_scan(phantom_pair[1], shift), FrameOfReferenceUID=CT_FRAME), tmp_path / "ct"
    )
    assert_refused(cli("evaluate", perfect, ct), "different frames of reference")
    export([registration(CT_FRAME, {FRAME: shift})], ct, "REG")
    scores = json.loads(cli("evaluate", perfect, ct, "--json").out)
    assert scores["mae"] == 0 and "registration_applied" in get_codes(scores["findings"])
    mask = move_scan(phantom_pair[1].with_data(phantom_pair[1].data > 500), shift)
    wrong = sct.load(perfect).with_data(np.where(mask.data, phantom_pair[1].data + 7, 0))
    assert sct.evaluate(wrong, sct.load(ct), mask)["mae"] == pytest.approx(7)
    other = export(series(phantom_pair[1], PatientID="P2"), tmp_path / "other")
    assert_refused(cli("evaluate", perfect, other), "different patient IDs")


def test_check_and_train_apply_the_registration_or_reject_the_pair(data_set, cli, tmp_path):
    root, shift = tmp_path / "data", create_translation(30, 0, 0)
    for index, case in enumerate(find_cases(data_set)[:4]):
        export(series(case.read("source")), root / case.id / "cbct")
        ct = move_scan(case.read("ct"), shift)
        export(series(ct, FrameOfReferenceUID=CT_FRAME), root / case.id / "ct")
        if index:
            export([registration(CT_FRAME, {FRAME: shift})], root / case.id, "REG")
    patients = json.loads(cli("check", root, "--json").out)["patients"]
    assert [each["verdict"] for each in patients] == ["faulty", "ok", "ok", "ok"]
    assert "different frames" in patients[0]["reason"]
    assert find_cases(root)[1].read("ct").shares_grid(find_cases(data_set)[1].read("ct"))
    result = cli(*train_args(root, tmp_path / "run", "--config.data.check=off"))
    assert_refused(result, "0XA000", "different frames")


@pytest.mark.xdist_group("unet")
def test_real_export_gives_one_result_however_it_is_stored(site, public_data, cli, tmp_path):
    root = unpack(public_data / "dicom/pancreas.tar.xz", tmp_path / "in")
    shift = create_translation(30, -12, 55)
    for name in ("offset", "frame"):
        for file in shutil.copytree(root / "cbct", tmp_path / name).iterdir():
            dataset = pydicom.dcmread(file)
            ct_frame = dataset.FrameOfReferenceUID
            if name == "offset":
                dataset.RescaleIntercept += 1024
            else:
                dataset.FrameOfReferenceUID = FRAME
                dataset.ImagePositionPatient = (
                    (dataset.ImagePositionPatient - shift[:3, 3]).round(6).tolist()
                )
            dataset.save_as(file)
    export([registration(ct_frame, {FRAME: shift})], tmp_path / "frame", "REG")
    results = []
    for scan in (root / "cbct", tmp_path / "offset", tmp_path / "frame"):
        flags = (
            "--planning-ct",
            root / "ct",
            "--target",
            root / "rtstruct",
            "--target-structure=ROI",
        )
        result = cli(
            "translate", site / "runs/model", scan, tmp_path / "out", *flags, "--json", "--force"
        )
        thickness = json.loads(result.out)["thickness"]
        assert all(angle["complete"] for angle in thickness)
        results.append((sct.load(tmp_path / "out").data, [a["thickness_mm"] for a in thickness]))
    for hu, thickness_mm in results[1:]:
        np.testing.assert_allclose(hu, results[0][0], atol=1)
        np.testing.assert_allclose(thickness_mm, results[0][1], atol=0.01)
    header = pydicom.dcmread(tmp_path / "out/sct_0002.dcm")
    ct_series = sct.load(root / "ct").source.header.SeriesInstanceUID
    assert header.RelatedSeriesSequence[0].SeriesInstanceUID == ct_series
    assert "+pCT" in header.SeriesDescription


def test_registration_is_found_among_those_of_a_course(phantom_pair, cli, tmp_path):
    slices = series(phantom_pair[0])
    cbct = export(slices, tmp_path / "fraction/cbct")
    ct = export(series(phantom_pair[1], FrameOfReferenceUID=CT_FRAME), tmp_path / "planning/ct")
    objects = [registration(CT_FRAME, {FRAME: create_translation(n, 0, 0)}) for n in range(12)]
    for index, each in enumerate(objects):
        uid = slices[0].SOPInstanceUID if index == 5 else f"1.77.{index}"
        each.RegistrationSequence[0].ReferencedImageSequence = [item(ReferencedSOPInstanceUID=uid)]
    args = "prepare", cbct, ct, tmp_path / "out", "--json", "--force"
    assert "no_clinical_match" in get_codes(json.loads(cli(*args).out)["findings"])
    export(objects, tmp_path / "fraction/reg")
    assert json.loads(cli(*args).out)["registration"]["translation_mm"] == [5, 0, 0]
    record = json.loads(cli(*args, "--registration", export(objects[:1], tmp_path / "x")).out)
    assert get_codes(record["findings"], ["review"]) == {"registration_other_images"}
