"""Kills, Ctrl-C, full disks and read-only folders. SCT_KILLS=20 kills each job 20 times."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import REPOSITORY, assert_refused, train_args

import sct
from sct.checkpoints import Checkpoints
from sct.runs import Run
from sct.workflows.experiment import Experiment

KILLS = int(os.environ.get("SCT_KILLS", 2))
pytestmark = pytest.mark.xdist_group("faults")


def start(*args, prefix=()):
    if prefix and sys.platform != "linux":
        pytest.skip(f"needs Linux's {prefix[0]}")
    command = [*prefix, sys.executable, "-m", "sct", *map(str, args)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=REPOSITORY, **pipes)


def finish(process):
    process.err = process.communicate(timeout=300)[1]
    process.status = process.returncode
    return process


def wait_for(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.001)


def kill_at_random(args, begun, within_s, seed):
    """Returns whether the job was still running."""
    with start(*args) as process:
        wait_for(process, begun)
        time.sleep(np.random.default_rng(seed).uniform(0, within_s))
        process.kill()
        return process.wait() == -signal.SIGKILL


def shapes(run):
    return Experiment.open(Run(run)).store.shapes


def staging(folder):
    return lambda: any(folder.glob(".partial-*"))


def test_killed_training_loses_nothing_and_ends_with_the_same_model(
    trained, data_set, tmp_path, cli
):
    run, landed = tmp_path / "run", 0
    states = Checkpoints(run / "checkpoints/state")
    for seed in range(KILLS):
        if (run / "results.json").exists() or seed % 4 == 3:
            shutil.rmtree(run)
        done, since = max(states.numbers(), default=0), time.time()
        record = run / ("metrics.jsonl" if seed % 2 and done < 3 else "config.json")

        def begun(record=record, since=since):
            return record.exists() and record.stat().st_mtime >= since

        landed += kill_at_random(train_args(data_set, run), begun, 2 if seed % 2 else 6, seed)
        assert done <= max(states.numbers(), default=0) <= len(Run(run).records())
        for number in states.numbers():
            states.restore(number, {})
    assert landed and cli(*train_args(data_set, run)).status == 0
    assert (run / "model/model.json").read_text() == (trained / "model/model.json").read_text()
    assert not list(run.rglob(".partial-*")) and len(Run(run).records()) == 3
    newest = [Checkpoints(r / "checkpoints/state").restore(3, shapes(r)) for r in (run, trained)]
    jax.tree.map(np.testing.assert_array_equal, *newest)


def test_a_killed_translation_leaves_a_whole_series_or_none(trained, patient, tmp_path, cli):
    sct.save(patient.cbct.with_data(np.tile(patient.cbct.data, 12)), tmp_path / "cbct.nii")
    args, out = ("translate", trained, tmp_path / "cbct.nii"), tmp_path / "out/sct"
    assert cli(*args, tmp_path / "expected").status == 0
    expected, cut_short = sct.load(tmp_path / "expected").data, 0
    for seed in range(KILLS):
        shutil.rmtree(out.parent, ignore_errors=True)
        kill_at_random((*args, out), staging(out.parent), 0.3 * (seed > 0), seed)
        if not out.exists():
            cut_short += 1
            assert cli(*args, out).status == 0
            assert [path.name for path in out.parent.iterdir()] == ["sct"]
        np.testing.assert_array_equal(sct.load(out).data, expected)
    assert cut_short


def test_a_killed_export_leaves_a_whole_model_or_none(trained, data_set, run_copy, cli):
    expected, landed = (trained / "model/model.json").read_text(), 0
    for seed in range(KILLS):
        args = "sweep", "--workdir", run_copy, "--force"
        unmarked = lambda: not (run_copy / "results.json").exists()  # noqa: E731
        landed += kill_at_random(args, unmarked, (0.01, 1)[seed % 2], seed)
        if (run_copy / "model").exists():
            sct.load_model(run_copy)
        assert cli(*train_args(data_set, run_copy)).status == 0
        assert (run_copy / "model/model.json").read_text() == expected
        assert json.loads((run_copy / "results.json").read_text())["test"]
    assert landed


def test_ctrl_c_says_so_and_keeps_the_checkpoint(data_set, tmp_path, cli):
    args = train_args(data_set, tmp_path, "--config.train.epochs=50")
    process = start(*args, prefix=["env", "--default-signal=INT"])
    wait_for(process, (tmp_path / "checkpoints/state/1").exists)
    assert_refused(cli(*args), "another process")
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130 and "Traceback" not in process.err
    assert process.err.endswith("Interrupted. Finished work is kept.\n")
    assert Checkpoints(tmp_path / "checkpoints/state").numbers()


def test_a_full_disk_stops_training_and_keeps_the_run(run_copy, data_set, cli):
    args = train_args(data_set, run_copy, "--config.train.epochs=2")
    # To a program, a limit on the size of its files is like a full disk.
    result = finish(start(*args, prefix=["prlimit", "--fsize=200000"]))
    assert_refused(result, "state/4: cannot be written: File too large")
    assert Checkpoints(run_copy / "checkpoints/state").numbers() == [2, 3]
    assert "Resuming after checkpoint 3" in cli(*args).err


@pytest.mark.parametrize("name", ["sct.nii", "sct.mha", "sct.mhd", "sct.nrrd", "dicom"])
def test_a_full_disk_leaves_the_earlier_result(name, patient, tmp_path):
    sct.save(patient.ct, tmp_path / name)
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{name}: cannot be written: .*$"):
            sct.save(patient.cbct.with_data(np.tile(patient.cbct.data, (9, 9, 1))), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.rglob("*")) == before
    np.testing.assert_array_equal(sct.load(tmp_path / name).data, patient.ct.data)


def test_a_read_only_folder_is_named_before_any_work(trained, data_set, tmp_path):
    # Root may write anywhere, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    Path(tmp_path).chmod(0o555)
    scan = data_set / "0XA000/cbct.nii.gz"
    for args in train_args(data_set, tmp_path), ("translate", trained, scan, tmp_path / "sct"):
        assert_refused(finish(start(*args, prefix=prefix)), tmp_path, "cannot be written")
    assert not list(tmp_path.iterdir())
