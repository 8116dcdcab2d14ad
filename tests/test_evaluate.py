import csv
import json

import numpy as np
import pytest
from conftest import assert_refused
from exports import export, series
from geometry import stored_as

import sct


def test_across_formats_and_grids(patient, tmp_path, cli):
    larger = np.pad(patient.ct.data, 2, constant_values=-1000)
    affine = patient.ct.affine.copy()
    affine[:, 3] = affine @ [-2, -2, -2, 1]
    export(series(sct.Volume(larger, affine)), tmp_path / "ct")
    image = patient.ct.with_data(patient.ct.data + 25)
    sct.save(stored_as(image, (2, 0, 1), (1, -1, 1)), tmp_path / "a.nrrd")
    sct.save(patient.mask, tmp_path / "m.mha")
    result = cli(
        "evaluate", tmp_path / "a.nrrd", tmp_path / "ct", "--mask", tmp_path / "m.mha", "--json"
    )
    assert json.loads(result.out)["mae"] == pytest.approx(25, abs=0.01)


def test_a_cohort_gives_a_summary_and_a_csv_in_which_names_stay_text(patient, tmp_path, cli):
    for name, error in {"=1+1": 10, "b, c": 20, "d": 60}.items():
        sct.save(patient.ct.with_data(patient.ct.data + error), tmp_path / f"made/{name}/sct.nii")
        sct.save(patient.ct, tmp_path / f"real/{name}/ct.mha")
        sct.save(patient.mask, tmp_path / f"real/{name}/mask.mha")
    args = "evaluate", tmp_path / "made", tmp_path / "real", "--csv", tmp_path / "scores.csv"
    summary = json.loads(cli(*args, "--json").out)
    assert (summary["mae"], summary["median"]["mae"]) == (30, 20)
    assert summary["deviation"]["mae"] == pytest.approx(np.std([10, 20, 60]))
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert {row["patient"]: float(row["mae"]) for row in rows} == {"'=1+1": 10, "b, c": 20, "d": 60}
    assert_refused(cli(*args), "--force")
    (tmp_path / "real/d/ct.mha").unlink()
    result = cli(*args, "--force")
    assert_refused(result, "1 of 3", "d: has no ct")
    assert "Mean of 2" in result.out
    (tmp_path / "made/b, c/sct.nii").unlink()
    assert "they have no sct: b, c" in cli(*args, "--force").out
