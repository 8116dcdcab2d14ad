"""A command touches only its own outputs, and every option takes effect or is rejected."""

import contextlib
import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_refused
from exports import export, series

import sct
from sct.data.cases import find_cases
from sct.data.phantoms import phantom
from sct.io.outputs import reserve_outputs


def read_tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_output_never_overwrites_an_inputs_header_or_data(trained, patient, cli, tmp_path):
    sct.save(patient.cbct, tmp_path / "scan.mhd")
    before = read_tree(tmp_path)
    args = "translate", trained, tmp_path / "scan.mhd"
    assert_refused(cli(*args, tmp_path / "scan.MHD", "--force"), "scan.raw", "also an input")
    assert cli(*args, tmp_path / "scan.MHA").status == 0
    after = read_tree(tmp_path)
    assert after.pop(tmp_path / "scan.MHA") and after == before


def test_second_command_on_one_output_is_rejected(trained, data_set, cli, tmp_path):
    args = (
        "translate",
        trained,
        data_set / "0XA000/cbct.nii.gz",
        tmp_path / "new/sct.nii",
        "--force",
    )
    with reserve_outputs([tmp_path / "new/sct.nii"], force=False):
        assert_refused(cli(*args), "another command is writing")
    assert not list(tmp_path.iterdir())
    assert cli(*args).status == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["sct.nii"]


def test_force_keeps_another_outputs_filled_mask(trained, cli, tmp_path):
    for name, scan in zip(
        ("cbct", "ct"), phantom((48, 48, 8), np.random.default_rng(1)), strict=False
    ):
        sct.save(scan, tmp_path / f"{name}.nii")
    args, flags = (
        ("translate", trained, tmp_path / "cbct.nii"),
        ("--planning-ct", tmp_path / "ct.nii"),
    )
    cli(*args, tmp_path / "a.nii", *flags)
    mask = (tmp_path / "a_filled.nii.gz").read_bytes()
    assert cli(*args, tmp_path / "a.mha", "--force").status == 0
    assert_refused(
        cli(*args, tmp_path / "a.mha", *flags, "--force"), "not the filled mask of a.mha"
    )
    assert (tmp_path / "a_filled.nii.gz").read_bytes() == mask


def test_force_keeps_a_users_files(trained, data_copy, cli, tmp_path):
    (report := data_copy / "0XA000/report.html").write_text("<p>notes</p>")
    args = "translate", trained, data_copy, data_copy, "--force"
    assert cli(*args).status == 0
    assert_refused(cli(*args, "--report", tmp_path / "all.html"), "not a report of sct")
    assert_refused(cli("simulate", data_copy, "--force"), "more than simulated pairs")
    assert report.read_text() == "<p>notes</p>"


def test_output_may_not_be_inside_an_input_or_the_working_directory(
    trained, patient, cli, tmp_path
):
    cbct = export(series(patient.cbct), tmp_path / "ex/p1/cbct")
    ct = export(series(patient.ct), tmp_path / "ex/p1/ct")
    (tmp_path / "empty").mkdir()
    before = read_tree(tmp_path)
    with contextlib.chdir(tmp_path / "empty"):
        for args, message in [
            (("prepare", tmp_path / "ex", tmp_path / "ex"), "also an input"),
            (("prepare", cbct, ct, tmp_path / "ex/p1"), "ambiguous"),
            (("prepare", cbct, ct, ct / "pair"), "inside the input"),
            (("translate", trained, cbct, cbct / "sct"), "inside the input"),
            (("translate", trained, cbct, cbct / "sct.nii.gz"), "inside the input"),
            (("translate", trained, cbct, "."), "working directory"),
            (("simulate", "."), "working directory"),
        ]:
            assert_refused(cli(*args, "--force"), message)
    assert read_tree(tmp_path) == before


def test_staging_directory_has_ordinary_permissions(patient, tmp_path, monkeypatch):
    (tmp_path / "ordinary").mkdir()
    modes, replace = [], Path.replace

    def record_mode(path, target):
        modes.append(stat.S_IMODE(path.parents[1].stat().st_mode))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", record_mode)
    sct.save(patient.ct, tmp_path / "ct.nii")
    assert modes == [stat.S_IMODE((tmp_path / "ordinary").stat().st_mode)]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hu-table=table.csv", "needs --target or --report"),
        ("--fail-share=0.25", "needs --qc"),
        ("--tolerance=1", "needs --qc"),
        ("--series=1", "is not DICOM"),
        ("--ct-series=1", "needs --planning-ct"),
        ("--registration=none", "needs --planning-ct"),
        ("--target-structure=PTV", "needs --target"),
        ("--target=0,0,0 --target-structure=PTV", "is no file"),
    ],
)
def test_option_without_effect_is_rejected(flag, message, trained, data_set, cli, tmp_path):
    scan = data_set / "0XA000/cbct.nii.gz"
    assert_refused(cli("translate", trained, scan, tmp_path / "sct.nii", *flag.split()), message)
    assert not list(tmp_path.iterdir())


def test_other_commands_reject_options_without_effect(data_set, cli, tmp_path):
    ct = data_set / "0XA000/ct.nii.gz"
    assert_refused(cli("evaluate", ct, ct, "--ct-series=2"), "is not DICOM")
    assert_refused(cli("simulate", tmp_path / "out", "--ct", data_set, "--size=32"), "--size")
    flags = f"--workdir={tmp_path}/run", f"--config.data.root={data_set}"
    result = cli("train", "--config=unet", *flags, "--config.data.phantom_shape=(32,32,4)")
    assert_refused(result, "data.phantom_shape has no effect")


@pytest.mark.xdist_group("unet")
def test_model_key_that_contradicts_the_pretrained_model_is_rejected(site, cli, tmp_path):
    flags = f"--config.model.pretrained={site / 'runs/model'}", "--config.model.norm=true"
    result = cli("train", "--config=unet", f"--workdir={tmp_path}/run", *flags)
    assert_refused(result, "has norm=False", "model.norm=True")


def test_nested_export_is_one_scan(trained, patient, cli, tmp_path):
    export(series(patient.cbct), tmp_path / "export/PATIENT/STUDY/CT")
    assert cli("translate", trained, tmp_path / "export", tmp_path / "sct.nii").status == 0


def test_ambiguous_patient_does_not_stop_a_batch(trained, data_copy, cli, tmp_path):
    sct.save(sct.load(data_copy / "0XA000/cbct.nii.gz"), data_copy / "0XA000/cbct.mha")
    result = cli("translate", trained, data_copy, tmp_path / "out", "--json")
    assert_refused(result, "1 of 6", "both cbct.mha and cbct.nii.gz")
    assert len(json.loads(result.out)["patients"]) == 5


def test_deformed_ct_is_the_reference(data_copy, cli):
    directory = data_copy / "0XA000"
    ct = sct.load(directory / "ct.nii.gz")
    sct.save(ct.with_data(ct.data + 5), directory / "ct_def.mha")
    shutil.copy(directory / "ct.nii.gz", directory / "sct.nii.gz")
    assert Path(find_cases(data_copy)[0].ct).name == "ct_def.mha"
    assert json.loads(cli("evaluate", data_copy, data_copy, "--json").out)["mae"] == 5
