"""Training estimators and checking scans, from end to end."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from conftest import assert_refused, interrupted_at_checkpoint
from faults import rewrite
from geometry import assert_same_in_patient_space, stored_as
from scipy import ndimage

import sct
from sct import supervised
from sct.cli import main
from sct.data.phantoms import imitate_sct, phantom, write_phantoms
from sct.imaging.scan import find_body
from sct.qc.stacks import Stack
from sct.qc.training import map_course, reader
from sct.runs import Run
from sct.workflows.qc_compare import cross_validate
from sct.workflows.watch import open_plan

SHAPE = (32, 32, 12)
SMALL = {
    "qc_map": {"model.width": "0.5", "model.members": "2", "train.epochs": "12"},
    "qc_mr": {"model.width": "0.03125", "train.epochs": "2"},
}
pytestmark = pytest.mark.xdist_group("qc")


def qc_args(root, workdir, *extra, config="qc_map"):
    keys = {"data.root": root, "data.split": "(8,2,2)", **SMALL.get(config, SMALL["qc_mr"])}
    flags = (f"--config.{key}={value}" for key, value in keys.items())
    return ["train", f"--config={config}", f"--workdir={workdir}", *flags, *extra]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "scts"
    write_phantoms(root, 12, SHAPE, 0, "sct")
    return root


@pytest.fixture(scope="module")
def runs(cohort, tmp_path_factory):
    folders = {config: tmp_path_factory.mktemp("runs") / config for config in SMALL}
    for config, folder in folders.items():
        assert main(qc_args(cohort, folder, config=config)) == 0
    return folders


@pytest.fixture(scope="module")
def estimator(runs):
    return sct.load_estimator(runs["qc_map"])


@pytest.fixture(scope="module")
def scan():
    rng = np.random.default_rng(7)
    cbct, ct, mask = phantom(SHAPE, rng)
    return imitate_sct(ct, rng), mask, cbct


def flagged(result):
    return {each.index for each in result.slices if each.flagged}


@pytest.mark.parametrize("config", SMALL)
def test_the_command_agrees_with_the_runs_results_and_the_true_error(
    config, runs, cohort, tmp_path, cli
):
    name, rows = next(iter(read(runs[config] / "results.json")["test"]["patients"].items()))
    files = [cohort / name / f"{role}.nii.gz" for role in ("sct", "ct", "mask")]
    image, ct, mask = map(sct.load, files)
    true = np.abs(image.data - ct.data).mean((0, 1), where=mask.data > 0)
    np.testing.assert_allclose(rows["true_hu"], true, rtol=1e-4)
    args = "qc", runs[config], files[0], tmp_path, "--mask", files[2], "--json"
    result = cli(*args)
    found = json.loads(result.out)
    assert result.status == (3 if found["verdict"] == "fail" else 0)
    maes = [each["mae_hu"] for each in found["slices"]]
    np.testing.assert_allclose(maes, rows["predicted_hu"], rtol=1e-3)
    assert all(each["low_hu"] < each["mae_hu"] < each["high_hu"] for each in found["slices"])
    volume = sct.load(tmp_path / "predicted_mae.nii.gz")
    assert volume.shares_grid(image)
    np.testing.assert_allclose(volume.data, np.broadcast_to(maes, SHAPE), rtol=1e-6)
    table = list(csv.DictReader((tmp_path / "slices.csv").read_text().splitlines()))
    assert [float(row["mae_hu"]) for row in table] == maes
    assert (tmp_path / "overlay.png").exists()
    assert (tmp_path / "predicted_error.nii.gz").exists() == (config == "qc_map")
    assert_refused(cli(*args), "--force")
    assert "simulated phantoms" in (runs[config] / "report.html").read_text()


def test_the_map_learns_where_the_error_is_and_its_mean_is_the_slices_mae(estimator, cohort, runs):
    name = read(runs["qc_map"] / "split.json")["test"][0]
    image, ct, mask = (sct.load(cohort / name / f"{r}.nii.gz") for r in ("sct", "ct", "mask"))
    result, inside = sct.assess(estimator, image, mask), mask.data > 0
    error = result.error_volume.data
    np.testing.assert_allclose(
        error.mean((0, 1), where=inside), [s.mae_hu for s in result.slices], rtol=1e-4
    )
    high = result.high_error_volume().data.mean((0, 1), where=inside)
    np.testing.assert_allclose(high, [s.high_hu for s in result.slices], rtol=1e-4)
    assert np.corrcoef(error[inside], np.abs(image.data - ct.data)[inside])[0, 1] > 0.4


def test_each_patient_calibrates_a_member_that_never_saw_it(runs, tmp_path):
    run = Run(runs["qc_map"])
    course = map_course(run.config(), open_plan(run), reader(0, tmp_path))
    unseen = course.unseen(np.arange(2))
    assert len(unseen) == 10
    for number, case in enumerate(course.trained):
        assert number not in course.lessons["map"].items[unseen[case][0]][:, 0]


@pytest.mark.parametrize("order", [((2, 0, 1), (-1, 1, -1)), ((1, 2, 0), (1, 1, -1))])
def test_indices_follow_the_files_own_axis_and_empty_slices_are_left_out(order, estimator, scan):
    data = np.pad(scan[0].data, [(0, 0), (0, 0), (3, 1)], constant_values=-1000)
    data[..., 7] += np.int16(
        100 * (np.indices(SHAPE[:2]).sum(0) % 2 * 2 - 1) * (data[..., 7] > -500)
    )
    image = scan[0].with_data(data)
    plain, stored = (sct.assess(estimator, v) for v in (image, stored_as(image, *order)))
    assert [each.index for each in plain.slices] == list(range(3, 15)) and 7 in flagged(plain)
    assert flagged(stored) == (
        {15 - n for n in flagged(plain)} if order[1][order[0].index(2)] < 0 else flagged(plain)
    )
    assert_same_in_patient_space(stored.error_volume, plain.error_volume, 1e-3)
    assert_same_in_patient_space(stored.mae_volume, plain.mae_volume, 1e-3)


def test_blank_slices_inside_the_body_do_not_pass(estimator, scan):
    data = scan[0].data.copy()
    data[..., 5:7] = -1000
    result = sct.assess(estimator, scan[0].with_data(data), limits=sct.Limits(1e4, tolerance=1e3))
    assert flagged(result) == {4, 7} and result.verdict == "review"


def test_one_bad_training_patient_does_not_dull_the_alarms(runs, cohort, tmp_path, cli):
    root = shutil.copytree(cohort, tmp_path / "data")
    name = read(runs["qc_mr"] / "split.json")["train"][0]
    rewrite(root / name / "sct.nii.gz", lambda hu: np.where(hu > -500, hu + 200, hu))
    assert name in cli(*qc_args(root, tmp_path / "run", config="qc_mr")).err
    clean, dirty = (sct.load_estimator(f).calibration for f in (runs["qc_mr"], tmp_path / "run"))
    assert dirty.alarms["level"] < 1.5 * clean.alarms["level"]


def test_a_bad_test_patient_is_found_before_training_and_the_folder_stays_free(
    runs, cohort, tmp_path, cli
):
    root = shutil.copytree(cohort, tmp_path / "data")
    file = root / read(runs["qc_map"] / "split.json")["test"][0] / "ct.nii.gz"
    ct = sct.load(file)
    sct.save(sct.Volume(ct.data, ct.affine + 900 * np.eye(4, k=1) * [0, 0, 0, 1]), file)
    assert_refused(cli(*qc_args(root, tmp_path / "run")), file.parent, "covers no slice")
    assert {path.name for path in (tmp_path / "run").iterdir()} <= {".lock"}


def test_a_fine_checkerboard_is_found_although_the_scan_is_resampled(estimator, scan):
    data = ndimage.zoom(scan[0].data, (4, 4, 1), order=1)
    data[..., 5] += np.int16(np.indices(data.shape[:2]).sum(0) % 2 * 120 - 60)
    fine = sct.Volume(data, scan[0].affine @ np.diag([0.25, 0.25, 1, 1]))
    result = sct.assess(estimator, fine)
    assert result.notes and result.error_volume.shares_grid(fine)
    assert any("checkerboard" in reason for reason in result.slices[5].reasons)


@pytest.mark.parametrize("config", SMALL)
def test_a_raw_cbct_or_other_anatomy_fails(config, runs, scan, tmp_path, cli):
    image, _, cbct = scan
    block = np.pad(np.full((10, 24, 12), 40), [(11, 11), (4, 4), (0, 0)], constant_values=-1000)
    for data in (cbct.data, image.data + 1000, block.astype(np.int16)):
        sct.save(image.with_data(data), tmp_path / "in.nii")
        result = cli("qc", runs[config], tmp_path / "in.nii", tmp_path / "out", "--force")
        assert result.status == 3 and result.out.startswith("fail")
        assert read(tmp_path / "out/qc.json")["verdict"] == "fail"


def test_grouping_slices_by_class_equals_running_all_four_regressors(runs, scan, monkeypatch):
    trained = sct.load_estimator(runs["qc_mr"])
    method, stack, classes = trained.method, Stack.of(find_body(scan[0]), 0), np.arange(12) % 4
    monkeypatch.setattr(type(method), "classify", lambda *_: classes)
    run = jax.vmap(lambda own: method.network(1).apply({"params": own}, method.images(stack)))
    middle, half = method._ranges()[..., None]
    offsets = jax.jit(run)(trained.params["regressors"])[..., 0]
    every = np.clip(middle + half * offsets, 0, method.bins[-1])
    assert np.ptp(every, axis=0).min() > 1
    grouped = method.predict(trained.params, stack).mae_hu
    np.testing.assert_allclose(grouped, every[classes, np.arange(12)], rtol=1e-4)


def test_each_network_of_the_cascade_keeps_its_best_epoch(runs):
    records = list(map(json.loads, (runs["qc_mr"] / "metrics.jsonl").read_text().splitlines()))
    for name, chosen in read(runs["qc_mr"] / "results.json")["chosen_epochs"].items():
        scores = np.array([record[f"{name}_validation"] for record in records])
        assert (scores[np.array(chosen) - 1, range(len(chosen))] == scores.max(0)).all()
    old = supervised.Progress(
        supervised.State(np.array([3, 4]), (), 0), np.array([1, 2]), np.ones(2), np.ones(2)
    )
    assert supervised._keep_best(old, np.array([0, 2]), 2, 0).best.tolist() == [1, 4]


@pytest.mark.parametrize("config", SMALL)
def test_an_interrupted_run_ends_with_the_same_model(config, runs, cohort, tmp_path, cli):
    args = qc_args(cohort, tmp_path, config=config)
    with interrupted_at_checkpoint(2):
        assert cli(*args).status == 130
    assert "Resuming after checkpoint 1" in cli(*args).err
    assert read(tmp_path / "model/model.json") == read(runs[config] / "model/model.json")
    assert "already finished" in cli(*args).err


def test_from_a_translation_run_only_its_unseen_patients_are_used(trained, tmp_path, cli):
    assert cli(*qc_args(trained, tmp_path, "--config.train.epochs=1", config="qc_cbct")).status == 0
    used = {name for side in read(tmp_path / "split.json").values() for name in side}
    assert len(used) == 3 and not used & set(read(trained / "split.json")["train"])
    assert read(tmp_path / "results.json")["phantoms"]


def test_cross_validation_tests_every_patient_once_in_the_papers_four_pairings(cohort, tmp_path):
    roots = {kind: tmp_path / kind for kind in ("cbct", "mr")}
    for number, folder in enumerate(sorted(cohort.iterdir())[:10]):
        # The same ids in both sets.
        shutil.copytree(folder, roots["mr" if number % 2 else "cbct"] / f"p{number // 2}")
    keys = {f"cascade.{k}": v for k, v in SMALL["qc_mr"].items()} | {"cascade.train.epochs": "1"}
    names = ["cascade_cbct", "cascade_mr", "cascade_mixed"]
    text = cross_validate(roots, names, 2, keys | {"map.model.members": "3"}, tmp_path / "out")
    assert all(
        f"cascade_{pair}" in text
        for pair in ("cbct on cbct", "mr on mr", "mixed on cbct", "mixed on mr")
    )
    assert "not run" not in text and (tmp_path / "out/deviations.png").exists()
    tested = [
        name for f in tmp_path.glob("out/cascade_mixed/*/split.json") for name in read(f)["test"]
    ]
    for split in map(read, tmp_path.glob("out/cascade_mixed/*/split.json")):
        assert not {n[2:] for n in split["train"]} & {n[2:] for n in split["test"]}
    assert sorted(tested) == [f"{root}/p{n}" for root in (1, 2) for n in range(5)]


def test_bad_input_is_named_and_writes_nothing(runs, trained, data_set, cohort, tmp_path, cli):
    image, out = cohort / "0XA000/sct.nii.gz", tmp_path / "out"
    assert_refused(cli("qc", trained, image, out), "is a translation model")
    assert_refused(cli("translate", runs["qc_map"], image, out), "is a quality-control model")
    assert_refused(cli("qc", runs["qc_map"], tmp_path / "gone.nii", out), "gone.nii")
    assert_refused(cli("qc", runs["qc_map"], image, out, "--fail-share=25"), "at most 1")
    assert_refused(cli("sweep", "--workdir", runs["qc_map"]), "no GAN run")
    assert not out.exists()
    assert_refused(cli(*qc_args(data_set, out)), data_set, "sct")
    assert_refused(
        cli(*qc_args(cohort, out, "--config.model.estimator=cascade")), "cannot be changed"
    )
    assert_refused(
        cli(*qc_args(cohort, out, "--config.model.pretrained=imagenet", config="qc_mr")), "width=1"
    )
