"""Runs that move, outlive a default, or have a damaged file; and damaged models and caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import assert_refused
from exports import export, series
from stored.make import train_args

import sct
from sct.data.cases import find_cases
from sct.io.files import remove
from sct.runs import Run

pytestmark = [
    pytest.mark.xdist_group("stored"),
    pytest.mark.usefixtures("lax_convolutions", "no_drawing"),
]
UNET_FLAGS = [
    *("--config=unet", "--config.model.width=0.25", "--config.model.levels=2"),
    *("--config.train.patch=16", "--config.train.steps=16", "--config.data.split=(2,1,0)"),
]


@pytest.fixture
def stored_runs(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "format3.zip", tmp_path / "stored")
    return tmp_path / "stored"


def test_run_resumes_after_it_moves_with_its_data(data_set, cli, tmp_path):
    def run_training(name, epochs, *flags):
        workdir = f"--workdir={tmp_path / name / 'run'}"
        return cli("train", *UNET_FLAGS, workdir, f"--config.train.epochs={epochs}", *flags)

    for case in find_cases(data_set)[:3]:
        for role, name in (("source", "cbct"), ("ct", "ct")):
            export(series(case.read(role)), tmp_path / "a/data" / case.id / name)
    assert run_training("a", 1, f"--config.data.root={tmp_path / 'a/data'}").status == 0
    (tmp_path / "a").rename(tmp_path / "b")
    for directory in [path for path in (tmp_path / "b").rglob("*") if path.is_dir()]:
        (directory / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert "Resuming" in run_training("b", 2, f"--config.data.root={tmp_path / 'b/data'}").err
    (tmp_path / "b").rename(tmp_path / "c")
    assert "Resuming" in run_training("c", 3).err
    assert len(Run(tmp_path / "c/run").records()) == 3

    before = (tmp_path / "c/run/config.json").read_bytes()
    next((tmp_path / "c/data").glob("*/ct/IM0")).unlink()
    assert_refused(run_training("c", 9), "missing or changed")
    assert (tmp_path / "c/run/config.json").read_bytes() == before


def test_stored_config_supplies_the_keys_that_are_not_given(stored_runs, cli):
    run = stored_runs / "unet"
    config = json.loads((run / "config.json").read_text())
    config["train"]["learning_rate"] = 0.004  # as if a release had changed the default since
    (run / "config.json").write_text(json.dumps(config))
    args = "train", f"--workdir={run}", "--config.train.epochs=2"
    assert_refused(cli(*args, "--config=unet_mr"), "data.source")
    assert_refused(cli(*args, "--config=unet", "--config.train.learning_rate=0.006"), "was 0.004")
    assert cli(*args, "--config=unet").status == 0
    assert Run(run).config()["train"]["learning_rate"] == 0.004


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"other": 1}'])
def test_empty_json_file_in_a_run_is_named(content, stored_runs, cli):
    run = stored_runs / "unet"
    for name in ("config.json", "plan.json", "metrics.jsonl", "losses/0001.json"):
        original = (run / name).read_bytes()
        (run / name).write_text(content)
        assert_refused(cli(*train_args("unet", run, 2)), Path(name).name, "damaged")
        (run / name).write_bytes(original)
    (run / "report.html").touch()
    (run / "results.json").write_text(content)
    assert_refused(cli(*train_args("unet", run, 1)), "results.json", "damaged")


def list_edits(record):
    """Yield `record` with each value, at any depth, removed or replaced by an invalid one."""
    for key, value in record.items():
        yield {name: item for name, item in record.items() if name != key}
        for invalid in (None, -1, [], 0 if isinstance(value, str) else "text"):
            yield record | {key: invalid}
        if isinstance(value, dict):
            yield from (record | {key: edited} for edited in list_edits(value))


@pytest.mark.parametrize("name", ["fqga_single", "unet", "qc_map"])
def test_edited_model_is_rejected_or_gives_the_same_result(name, stored_runs):
    path = stored_runs / name / "model/model.json"
    card = json.loads(path.read_text())
    scan = sct.load(next((stored_runs / name).glob("made/phantoms/0XA000/[cs]*ct.nii.gz")))

    def compute_result():
        if name == "qc_map":
            return sct.assess(sct.load_estimator(path.parent), scan).mae_hu
        return sct.translate(sct.load_model(path.parent), scan).data.tolist()

    expected = compute_result()
    section = "settings" if name == "qc_map" else "architecture"
    resized = [card | {section: card[section] | {key: 3}} for key in ("width", "blocks", "levels")]
    rejected_count = 0
    for edited in [*list_edits(card), *resized]:
        path.write_text(json.dumps(edited))
        try:
            assert compute_result() == expected, edited
        except sct.InputError:
            rejected_count += 1
    assert rejected_count > 50


def test_truncated_compile_cache_entry_is_rewritten(tmp_path):
    code = "import jax; from sct import backend; backend.configure(); jax.jit(lambda x: 2 * x)(1.0)"
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    (entry,) = tmp_path.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert entry.stat().st_size > 200 and not result.stderr


def test_removed_files_are_emptied_first_unless_hard_linked(tmp_path):
    (directory := tmp_path / "checkpoint").mkdir()
    for name in ("single", "linked"):
        (directory / name).write_bytes(b"weights")
    (tmp_path / "backup").hardlink_to(directory / "linked")
    with (directory / "single").open("rb") as stream:
        remove(directory)
        assert stream.read() == b""
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"weights"]
