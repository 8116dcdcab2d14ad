"""One verdict from typed findings, in Python and in every command."""

import json
import re

import numpy as np
import pydicom
import pytest
from anatomy import RADIUS, create_ellipse, create_scan, create_slice, get_codes, store_scan
from conftest import REPOSITORY, assert_refused
from exports import export, series

import sct
from sct.data.phantoms import phantom
from sct.findings import Code, decide_verdict
from sct.imaging.consistency import compare_with_planning_ct

pytestmark = pytest.mark.xdist_group("unet")
LENIENT = {"tolerance": 1e6, "review_hu": 1e6}
LENIENT_FLAGS = "--tolerance=1e6", "--review-hu=1e6"
FIELD = np.hypot(*np.indices((56, 56, 12))[:2] - 27.5) < 14


@pytest.fixture(scope="module")
def phantom_pair():
    return phantom((56, 56, 12), np.random.default_rng(11))[:2]


@pytest.fixture
def run_translate(site, cli, tmp_path):
    (tmp_path / "simulated.json").write_text('{"simulated": "phantom"}')

    def run_command(scan, *flags, output="out/sct.nii", ct=None):
        sct.save(scan, tmp_path / "scan.nii")
        if ct:
            sct.save(ct, tmp_path / "ct.nii")
            flags += "--planning-ct", tmp_path / "ct.nii", "--registration=none"
        paths = site / "runs/model", tmp_path / "scan.nii", tmp_path / output
        return json.loads(cli("translate", *paths, "--json", "--force", *flags).out)

    return run_command


@pytest.mark.parametrize(
    ("case", "name", "verdict"),
    [
        ("whole", "sct.nii.gz", "pass"),
        ("truncated", "sct.mha", "review"),
        ("truncated", "sct", "review"),
        ("extended", "sct.nrrd", None),
        ("masked", "sct.mhd", "review"),
    ],
)
def test_file_alone_gives_the_verdict_of_its_translation(
    case, name, verdict, phantom_pair, site, run_translate, cli, tmp_path
):
    cbct, ct = phantom_pair
    flags = ["--qc", site / "runs/qc", *LENIENT_FLAGS]
    if case in ("truncated", "extended"):
        cbct = cbct.with_data(np.where(FIELD, cbct.data, -1000))
    if case == "masked":
        sct.save(ct.with_data((ct.data > -800) & (np.arange(12) < 4)), tmp_path / "mask.nii")
        flags += "--mask", tmp_path / "mask.nii"
    expected = run_translate(
        cbct, *flags, output=f"out/{name}", ct=ct if case == "extended" else None
    )
    assert expected["verdict"] == (verdict or expected["verdict"])
    path = tmp_path / "out" / name
    command = cli("qc", site / "runs/qc", path, tmp_path / "qc", *LENIENT_FLAGS, "--json")
    function = sct.assess(
        sct.load_estimator(site / "runs/qc"), sct.load(path), limits=sct.Limits(**LENIENT)
    )
    for actual in (json.loads(command.out), json.loads(json.dumps(function.to_json()))):
        assert actual == {key: expected[key] for key in actual}


def test_python_translation_carries_its_findings(phantom_pair, site):
    model, estimator = sct.load_model(site / "runs/model"), sct.load_estimator(site / "runs/qc")
    result = sct.translate(
        model, phantom_pair[0].with_data(np.where(FIELD, phantom_pair[0].data, -1000))
    )
    assessment = sct.assess(estimator, result, limits=sct.Limits(**LENIENT))
    assert get_codes(assessment.findings, ["review"]) == {"fov_truncation", "estimator_simulated"}


@pytest.mark.parametrize("code", ["metal", "empty_slices"])
@pytest.mark.parametrize("is_own", [True, False])
def test_rod_and_blank_slices_are_flagged(code, is_own, phantom_pair, site):
    image = (
        sct.translate(sct.load_model(site / "runs/model"), phantom_pair[0])
        if is_own
        else phantom_pair[1]
    )
    hu = image.data.astype(np.float32)
    if code == "metal":
        hu[27:29, 27:29] = 20000
    else:
        hu[..., 6:] = -1000
    estimator = sct.load_estimator(site / "runs/qc")
    result = sct.assess(estimator, image.with_data(hu), limits=sct.Limits(**LENIENT))
    assert code in get_codes(result.findings, ["review"])


def test_scaled_bone_is_flagged(phantom_pair, site):
    estimator = sct.load_estimator(site / "runs/qc")
    image = sct.translate(sct.load_model(site / "runs/model"), phantom_pair[0])
    scaled = image.with_data(np.where(image.data > 200, 1.5 * image.data, image.data))
    reasons = [" ".join(sct.assess(estimator, each).reasons) for each in (image, scaled)]
    assert "bone at unusually" not in reasons[0] and "bone at unusually" in reasons[1]


@pytest.mark.parametrize(
    ("lung_hu", "heart_hu", "verdict"),
    [
        (-819, 0, None),
        (-790, 40, None),
        (-1007, 0, "fail"),
        (-819, 255, "fail"),
        (-819, 120, "review"),
    ],
)
def test_hu_limits_are_relative_and_regional(lung_hu, heart_hu, verdict):
    ct = create_scan(create_slice("thorax", -819), slice_count=12)
    plane = create_slice("thorax", lung_hu) + heart_hu * create_ellipse(35, 32, 15, -25)
    result = create_scan(plane, slice_count=12, seed=1, is_clipped=False)
    measured = np.ones(ct.data.T.shape, bool)
    comparison = compare_with_planning_ct(
        result.data.T, ct.data.T, ct.data.T, measured, ct.spacing_mm[::-1]
    )
    assert decide_verdict(comparison.findings, has_estimate=False) == verdict


@pytest.mark.parametrize("defect", [None, "truncated", "empty slices"])
def test_only_measured_voxels_of_the_planning_ct_are_known(defect, run_translate):
    ct = create_scan(create_slice("pelvis"))
    cbct = store_scan(ct, 120)
    if defect == "truncated":
        ct = store_scan(ct, 140)
    if defect == "empty slices":
        ct = ct.with_data(np.where(np.arange(8) < 3, -1000, ct.data))
    record = run_translate(cbct, "--target=0,0,3", ct=ct)
    lateral, anterior = record["thickness"][18], record["thickness"][0]
    assert ("fov_truncation" in get_codes(record["findings"])) == bool(defect)
    assert lateral["complete"] == (not defect) and anterior["complete"]
    assert (lateral["difference_mm"] is None) == bool(defect)


def test_untruncated_phantom_takes_nothing_from_the_planning_ct(run_translate):
    scan = create_scan(create_slice("catphan"))
    scan = scan.with_data(np.where(RADIUS[..., None] < 104, scan.data, -1000))
    record = run_translate(scan, ct=create_scan(create_slice("catphan"), seed=1))
    assert not get_codes(record["findings"]) & {"fov_truncation", "fov_extended"}
    assert not sct.load(record["filled_mask"]).data.any()


def test_patient_position_can_be_set_for_any_format(
    phantom_pair, site, run_translate, cli, tmp_path
):
    supine = run_translate(phantom_pair[0], "--target=20,20,0")
    prone = run_translate(phantom_pair[0], "--target=20,20,0", "--patient-position=hfp")
    assert get_codes(supine["findings"]) - get_codes(prone["findings"]) == {"position_assumed"}
    assert prone["thickness"][0]["thickness_mm"] == pytest.approx(
        supine["thickness"][36]["thickness_mm"]
    )
    args = (
        "translate",
        site / "runs/model",
        export(series(phantom_pair[0], PatientPosition=""), tmp_path / "in"),
    )
    assert "HFS is assumed" in cli(*args, tmp_path / "assumed").err
    result = cli(*args, tmp_path / "given", "--patient-position=FFP", "--target=20,20,0")
    assert pydicom.dcmread(tmp_path / "given/sct_0001.dcm").PatientPosition == "FFP"
    assert len(re.findall(r"^\| \d+ +\| +[\d.]+ \|", result.out, re.MULTILINE)) == 72
    assert_refused(cli(*args, tmp_path / "a.nii", "--patient-position=FFP"), "needs --target")


def test_every_code_is_documented():
    text = (REPOSITORY / "docs/findings.md").read_text()
    assert [code for code in Code if f"`{code}`" not in text] == []
