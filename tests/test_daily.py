"""The commissioning page from end to end, and the daily job with the models that it makes."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pydicom
import pytest
from conftest import assert_refused, train_args
from exports import export, series, structure_set, unpack
from geometry import stored_as
from playwright.sync_api import expect, sync_playwright

import sct
from sct.config import load_config
from sct.data.phantoms import phantom
from sct.imaging.consistency import compare_with_planning_ct
from sct.qc.critic import critic
from sct.runs import Run
from sct.workflows.planning import prepare_run

pytestmark = pytest.mark.xdist_group("unet")
SHAPE = (56, 56, 12)
LENIENT = "--tolerance=1e6", "--review-hu=1e6"


@pytest.fixture(scope="module")
def pair():
    return phantom(SHAPE, np.random.default_rng(11))[:2]


@pytest.fixture
def job(site, cli, tmp_path):
    def run(scan, *flags, output="sct.nii", model="runs/model"):
        if isinstance(scan, sct.Volume):
            sct.save(scan, scan := tmp_path / "scan.nii")
        result = cli(
            "translate", site / model, scan, tmp_path / output, "--json", "--force", *flags
        )
        result.json = json.loads(result.out or "null")
        return result

    return run


def test_commissioning_ends_with_a_checked_patient(site):
    text = (site / "report.html").read_text()
    digest = sct.load_model(site / "runs/model").provenance["weights_sha256"]
    assert digest in text and "another model" not in text
    assert "Müller" not in text and "19500101" not in text
    assert len((site / "scores.csv").read_text().splitlines()) == 7


def test_a_fail_has_its_status_and_is_in_the_series(site, job, tmp_path):
    scan = shutil.copytree(site / "exports/patient1/cbct", tmp_path / "cbct")
    as_real = job(scan, "--qc", site / "runs/qc", *LENIENT).json
    assert as_real["verdict"] == "review" and "simulated" in as_real["reasons"][0]
    (tmp_path / "simulated.json").write_text('{"simulated": "phantom"}')
    for limits, verdict, status in ((LENIENT, "pass", 0), (["--fail-hu=0.1"], "fail", 3)):
        result = job(scan, "--qc", site / "runs/qc", *limits, output="out")
        assert (result.json["verdict"], result.status) == (verdict, status)
        header = pydicom.dcmread(tmp_path / "out/sct_0001.dcm")
        assert header.SeriesDescription.endswith(f"QC {verdict.upper()}")
    assert "verdict" not in job(scan).json


def test_the_check_equals_sct_qc_on_the_result(site, job, pair, cli, tmp_path):
    mask = tmp_path / "mask.nii"
    stored = stored_as(pair[0], (2, 0, 1), (-1, 1, 1))
    sct.save(pair[1].with_data(pair[1].data > -800), mask)
    ours = job(stored, "--qc", site / "runs/qc", "--mask", mask).json
    args = site / "runs/qc", tmp_path / "sct.nii", tmp_path / "qc", "--mask", mask, "--json"
    assert ours["slices"] == json.loads(cli("qc", *args).out)["slices"]
    other = job(stored, "--qc", site / "runs/qc", *LENIENT, model="runs/tuned").json
    assert other["verdict"] == "review" and "another model" in other["reasons"][-1]


def test_the_planning_ct_fills_what_the_field_cuts_off_with_no_step(job, pair, tmp_path):
    cbct, ct = pair
    radii = np.hypot(*np.indices(SHAPE[:2]) - 27.5)
    cut = cbct.with_data(np.where(radii[..., None] < 13, cbct.data, -1000))
    moved = ct.affine.copy()
    moved[:3, 3] += 30, -20, 50
    sct.save(stored_as(sct.Volume(ct.data, moved), (1, 2, 0), (1, -1, 1)), tmp_path / "ct.nii")
    alone = job(cut, "--target=0,0,0").json
    assert not any(angle["complete"] for angle in alone["thickness"])
    result = job(cut, "--planning-ct", tmp_path / "ct.nii", "--target=-30,20,50").json
    assert all(angle["complete"] for angle in result["thickness"])
    hu, filled = sct.load(tmp_path / "sct.nii").data, sct.load(result["filled_mask"]).data > 0
    beyond = (radii[..., None] > 13) & (ct.data > -200)
    assert filled[beyond].all() and not filled[radii < 10].any()
    error = hu - ct.data
    assert np.median(abs(error[beyond])) < 15
    assert abs(error[abs(radii - 12.6) < 0.4]).mean() < 0.8 * abs(error[abs(radii - 9) < 1]).mean()
    job(cut)
    assert not (tmp_path / "sct_filled.nii.gz").exists()


@pytest.mark.parametrize("case", ["short mask", "cone"])
def test_every_kind_of_cut_is_flagged_and_filled(case, job, pair, tmp_path):
    cbct, ct = pair
    radii, flags = np.hypot(*np.indices(SHAPE[:2]) - 27.5)[..., None], []
    field = radii < (np.where(np.arange(12) < 2, 12, 27) if case == "cone" else 14)
    if case == "short mask":
        sct.save(ct.with_data(np.broadcast_to(radii < 11, SHAPE)), tmp_path / "mask.nii")
        flags = "--mask", tmp_path / "mask.nii"
    cut = cbct.with_data(np.where(field, cbct.data, -1000))
    alone = job(cut, "--target=0,0,-16.5", *flags).json
    assert "cuts the body" in alone["notes"][0]
    assert not any(angle["complete"] for angle in alone["thickness"])
    sct.save(ct, tmp_path / "ct.nii")
    assert "filled_mask" in job(cut, "--planning-ct", tmp_path / "ct.nii", *flags).json
    assert (sct.load(tmp_path / "sct.nii").data[ct.data > -100] > -700).all()


def test_an_sct_that_lacks_part_of_the_body_does_not_pass(site, job, pair, tmp_path):
    (cbct, ct), flags = pair, ("--qc", site / "runs/qc", *LENIENT)
    (tmp_path / "simulated.json").write_text('{"simulated": "phantom"}')
    across, radii = np.indices(SHAPE)[0], np.hypot(*np.indices(SHAPE)[:2] - 27.5)
    cut = job(cbct.with_data(np.where(radii < 13, cbct.data, -1000)), *flags).json
    assert cut["verdict"] == "review" and "cuts the body" in cut["reasons"][0]
    for limit, verdict in ((56, "pass"), (33, "review")):
        sct.save(ct.with_data((ct.data > -800) & (across < limit)), tmp_path / "mask.nii")
        result = job(cbct, *flags, "--mask", tmp_path / "mask.nii", output="dicom").json
        assert result["verdict"] == verdict and "HFS is assumed" in result["notes"][-1]
    assert "leaves out" in result["reasons"][0]


def test_fractions_stay_one_patient_for_the_estimator(site, tmp_path):
    source = shutil.copytree(site / "runs/tuned", tmp_path / "run")
    plan = json.loads((source / "plan.json").read_text())
    for case in plan["validation"]:
        folder = shutil.copytree(Path(case["ct"]).parent, tmp_path / case["id"])
        (folder / "registration.json").write_text('{"ct_sha256": "one planning CT"}')
        case["ct"] = str(folder / "ct.nii.gz")
    (source / "plan.json").write_text(json.dumps(plan))
    prepare_run(Run(tmp_path / "qc"), load_config("qc_map", {"data.root": str(source)}).to_dict())
    patient_of = json.loads((tmp_path / "qc/plan.json").read_text())["patient_of"]
    first, second = (patient_of[case["id"]] for case in plan["validation"])
    assert first == second


def test_changed_anatomy_is_told_from_wrong_hu():
    z, y, x = 2 * np.indices((20, 100, 100)) - np.array([20, 100, 100])[:, None, None, None]
    ct = np.where(np.hypot(y, x) < 80, 40.0, -1000)
    today = np.where((np.hypot(y, x) < 68) & (x**2 + y**2 + z**2 > 18**2), 40.0, -1000)
    cbct, everywhere = 0.6 * (today + 1000) - 1000, np.ones(ct.shape, bool)
    result = compare_with_planning_ct(today, cbct, ct, everywhere, np.full(3, 2.0))
    (soft,), anatomy = result.tissues, result.change
    assert soft.excess == 0 and anatomy.outline_mean_mm == pytest.approx(-12, abs=1.5)
    assert 15 < anatomy.new_gas_cm3 < 24.4 and anatomy.lost_gas_cm3 == 0
    cbct = 0.6 * (ct + 1000) - 1000
    result = compare_with_planning_ct(ct + 70, cbct, ct, everywhere, np.full(3, 2.0))
    (soft,), anatomy = result.tissues, result.change
    assert soft.excess > 2 and (anatomy.outline_far_mm, anatomy.new_gas_cm3) == (0, 0)


def test_a_target_as_a_point_a_mask_or_a_structure(site, job, pair, tmp_path):
    scan = export(series(pair[0]), tmp_path / "cbct")
    mask = np.zeros(SHAPE, bool)
    mask[20, 30, 5] = True
    sct.save(pair[0].with_data(mask), tmp_path / "target.nii")
    point = (pair[0].affine @ [20, 30, 5, 1])[:3] * [-1, -1, 1]
    square = point + np.array([[-2, -2, 0], [2, -2, 0], [2, 2, 0], [-2, 2, 0]])
    drawn = export([structure_set({"PTV": ("PTV", [square])})], tmp_path / "rs")
    targets = (
        [f"--target={','.join(map(str, point))}"],
        ["--target", tmp_path / "target.nii"],
        ["--target", drawn, "--target-structure=ptv"],
    )
    found = [[a["thickness_mm"] for a in job(scan, *t).json["thickness"]] for t in targets]
    np.testing.assert_allclose(found, [found[0]] * 3, atol=0.01)
    assert found[0][18] > found[0][54] + 30  # the target is on the right, and 90 on the left
    assert_refused(job(scan, "--target=900,0,0"), "beyond the scanned body")
    assert_refused(job(scan, "--target=85,62,0"), "beyond the scanned body")
    assert_refused(job(scan, "--target", drawn), "--target-structure")


def test_a_folder_of_patients_ends_with_a_summary(site, cli, tmp_path):
    root = shutil.copytree(site / "pairs", tmp_path / "pairs")
    (root / "patient2/cbct.nii.gz").write_bytes(b"junk")
    for name in "3456":
        shutil.rmtree(root / f"patient{name}")
    flags = "--qc", site / "runs/qc", *LENIENT, "--report", tmp_path / "all.html"
    result = cli("translate", site / "runs/model", root, tmp_path / "out", *flags)
    assert_refused(result, "1 of 2", "patient2")
    assert re.search(r"patient1 +\| review .* simulated", result.out)
    assert "not translated" in result.out
    assert 'href="out/patient1/report.html"' in (tmp_path / "all.html").read_text()
    (root / "patient2/cbct.nii.gz").unlink()
    assert_refused(
        cli("translate", site / "runs/model", root, tmp_path / "out", "--force"), "patient2"
    )
    assert not (tmp_path / "out/patient1/report.html").exists()


def test_a_refused_job_writes_nothing(job, pair, tmp_path):
    other = phantom(SHAPE, np.random.default_rng(12))[1]
    scan, report = export(series(pair[0]), tmp_path / "cbct"), tmp_path / "r.html"
    wrong = export(series(other, PatientID="P2"), tmp_path / "ct")
    assert_refused(job(scan, "--planning-ct", wrong, "--report", report), "different patient IDs")
    assert_refused(job(scan, "--report", tmp_path / "out/r.html", output="out"), "in the output")
    assert_refused(job(scan, "--fail-hu=50"), "needs --qc")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cbct", "ct"]


def test_the_real_export_goes_through_the_whole_job(site, job, public_data, tmp_path):
    root = unpack(public_data / "dicom/pancreas.tar.xz", tmp_path / "in")
    flags = "--qc", site / "runs/qc", "--planning-ct", root / "ct", "--report", tmp_path / "r.html"
    result = job(root / "cbct", *flags, output="out")
    # Neither network has seen a real patient.
    assert result.status == 3 and len(result.json["slices"]) == 8
    assert sct.load(result.json["filled_mask"]).shares_grid(sct.load(tmp_path / "out"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs the chromium command")
def test_the_report_works_in_a_browser_with_no_network(site, job, pair, tmp_path):
    text = "<img src=http://x.invalid onerror=alert(1)></script>"
    scan = export(series(pair[0], SeriesDescription=text), tmp_path / "cbct")
    job(scan, "--qc", site / "runs/qc", "--report", tmp_path / "r.html")
    problems, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())

        def picture(name):
            return page.evaluate(f"document.getElementById('{name}').toDataURL()")

        page.fill("#slice", "4")
        expect(page.locator("#caption")).to_contain_text("Slice 4:")
        before = picture("sct")
        page.hover("#sct")
        page.mouse.wheel(0, -100)
        expect(page.locator("#caption")).to_contain_text("Slice 5:")
        assert before != picture("sct") != picture("both")
        page.select_option("#overlay", "none")
        expect(page.locator("#both-label")).to_have_text("sCT")
        assert picture("sct") == picture("both")
        expect(page.get_by_role("cell", name=text)).to_be_visible()
    assert not problems
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.usefixtures("lax_convolutions", "no_drawing")
def test_the_predicted_mae_is_a_term_of_the_unpaired_objective(site, data_set, tmp_path, cli):
    def train(name, *flags):
        small = "--config.model.blocks=1", "--config.model.width=0.03125"
        return cli(*train_args(data_set, tmp_path / name, *small, *flags, config="cyclegan_single"))

    estimator = f"--config.loss.estimator={site / 'runs/qc'}"
    assert_refused(train("run", estimator), "need each other")
    assert train("run", estimator, "--config.loss.predicted=50").status == 0
    for r in Run(tmp_path / "run").records():
        rest = r["adversarial"] + 10 * r["cycle"] + 5 * r["identity"]
        assert r["predicted"] > 0 and r["generator"] == pytest.approx(rest + 50 * r["predicted"])


def test_an_estimator_is_no_loss_for_test_patients_whom_it_learned_from(site, tmp_path, cli):
    for folder in (site / "runs/qc/made/1").iterdir():
        copy = shutil.copytree(folder, tmp_path / "data" / folder.name)
        (copy / "sct.nii.gz").rename(copy / "cbct.nii.gz")
    flags = f"--config.loss.estimator={site / 'runs/qc'}", "--config.loss.predicted=1"
    split = "--config.data.split=(1,1,99)", "--config.data.check=off"
    result = cli(*train_args(tmp_path / "data", tmp_path / "run", *flags, *split))
    assert_refused(result, "loss.estimator learned from", "cannot be held out")


def test_the_critic_is_the_estimators_own_prediction_with_a_gradient(site, pair):
    estimator, single = sct.load_estimator(site / "runs/qc"), pair[1].data[4:52, 4:52, 5:6]
    image, everywhere = pair[1].with_data(single), np.ones((48, 48), np.float32)
    expected = sct.assess(estimator, image, image.with_data(everywhere[..., None])).mae_hu
    value, gradient = jax.value_and_grad(critic(estimator))(single.T[0].astype("f4"), everywhere)
    assert value == pytest.approx(expected, rel=0.1) and abs(gradient).max() > 0
