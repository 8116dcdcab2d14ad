"""Runs and models that earlier versions stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_refused
from stored.make import RUNS, output, train_args

import sct
import sct.model_files
from sct.runs import FORMAT, Run

pytestmark = [
    pytest.mark.xdist_group("stored"),
    pytest.mark.usefixtures("lax_convolutions", "no_drawing"),
]


def unpacked(version, name, folder):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"format{version}.zip", folder)
    return folder / name


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("version", "name"),
    [(n, name) for n in range(1, FORMAT + 1) for name in RUNS if n >= 3 or name != "unet_mr"],
)
def test_every_format_opens_whole_and_resumes(version, name, tmp_path, cli):
    run = unpacked(version, name, tmp_path)
    expected, before = json.loads((tmp_path / f"{name}.json").read_text()), Run(run).records()
    np.testing.assert_allclose(output(run), expected, atol=0.1)
    # The checkpoints alone give the same model again.
    shutil.rmtree(run / "model")
    assert cli(*train_args(name, run, 1)).status == 0
    np.testing.assert_allclose(output(run), expected, atol=0.1)
    assert f"Resuming after checkpoint {len(before)}" in cli(*train_args(name, run, 2)).err
    after = Run(run).records()
    assert after[: len(before)] == before and len(after) == 2 * len(before)
    assert not np.allclose(output(run), expected, atol=0.1)


def test_a_newer_format_is_refused(tmp_path, cli):
    run = unpacked(FORMAT, "unet", tmp_path)
    for file in (run / "config.json", run / "model/model.json"):
        edit(file, lambda stored: stored | {"format": 99})
    assert_refused(cli(*train_args("unet", run, 2)), "version 99", "upgrade")
    with pytest.raises(sct.InputError, match=r"version 99.*upgrade"):
        sct.load_model(run)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_opening_a_model_runs_no_pickle(tmp_path):
    model = unpacked(FORMAT, "unet", tmp_path) / "model"
    np.savez(model / "weights.npz", kernel=np.array([Trap(tmp_path / "sprung")]))
    digest = sct.model_files._digest(model / "weights.npz")
    edit(model / "model.json", lambda card: card | {"weights_sha256": digest})
    with pytest.raises(sct.InputError, match="damaged"):
        sct.load_model(model)
    assert not (tmp_path / "sprung").exists()
