"""Eight devices and two processes, against one device."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import SMALL_UNET, assert_refused

import sct
from sct import stepping
from sct.data.phantoms import write_phantoms
from sct.layout import lay_out
from sct.runs import Run

pytestmark = pytest.mark.xdist_group("devices")
# Between them these have dropout, a pool, a last batch that is not full, and lone and paired nets.
FLAGS = {
    "fqga_single": [
        "--config.model.width=0.03125",
        "--config.train.batch=4",
        "--config.loss.pool=3",
    ],
    "unet": [*SMALL_UNET, "--config.train.steps=6", "--config.train.batch=8"],
}
COMMON = "--config.data.split=(2,2,0)", "--config.data.check=off", "--config.train.epochs=1"


def start(args, devices):
    script = Path(__file__).with_name("quick_sct.py")
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script, *map(str, args)], env=env, **pipes)


def sct_on(*args, devices=1, processes=1, status=0):
    """Each process's standard output and standard error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [[f"--hosts={address},{processes},{n}"] * (processes > 1) for n in range(processes)]
    started = [start([*args, *own], devices) for own in flags]
    try:
        outputs = [process.communicate(timeout=300) for process in started]
    finally:
        for process in started:
            process.kill()
    assert [process.returncode for process in started] == [status] * processes, outputs
    return outputs


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("devices") / "data", 4, (32, 32, 6), seed=0)
    return folder


@pytest.fixture(scope="module", params=FLAGS)
def train(request, root):
    """Trains, and returns the run's folder. The run `one` had one device."""

    def train(name, *extra, **where):
        workdir = root.with_name(f"{request.param}-{name}")
        flags = f"--config={request.param}", f"--config.data.root={root}", f"--workdir={workdir}"
        sct_on("train", *flags, *FLAGS[request.param], *COMMON, *extra, **where)
        return workdir

    train.one = train("one")
    return train


def assert_same_training(run, expected):
    files = sorted(expected.glob("losses/*"))
    assert [file.name for file in sorted(run.glob("losses/*"))] == [file.name for file in files]
    for file in files:
        theirs = json.loads((run / "losses" / file.name).read_text())
        for name, curve in json.loads(file.read_text()).items():
            np.testing.assert_allclose(theirs[name], curve, rtol=5e-3, err_msg=name)
    maes = [
        json.loads((r / "results.json").read_text())["validation"]["mae"] for r in (run, expected)
    ]
    assert maes[0] == pytest.approx(maes[1], rel=2e-3)


def test_eight_devices_train_as_one_and_checkpoints_move_both_ways(train):
    eight, longer = train("eight", devices=8), "--config.train.epochs=2"
    assert_same_training(eight, train.one)
    if Run(eight).config()["family"] == "gan":
        return  # it stores its state in the same way
    shutil.copytree(train.one, f"{train.one}-to-eight")
    assert_same_training(train("one-to-eight", longer, devices=8), train("eight", longer))


@pytest.mark.usefixtures("lax_convolutions", "no_drawing")
def test_two_processes_train_and_sweep_as_one(train, cli):
    two = train("two", devices=2, processes=2)
    assert_same_training(two, train.one)
    assert len(list(two.glob("tensorboard/*"))) == 1 and not list(two.rglob(".partial*"))
    if Run(two).config()["family"] == "gan":
        shutil.rmtree(two / "validation")
        args = "sweep", "--workdir", two, "--first=1"
        (table, _), (silent, _) = sct_on(*args, processes=2)
        shutil.rmtree(two / "validation")
        assert table == cli(*args).out and not silent


def test_two_processes_share_out_a_data_set_and_stop_together(trained, data_copy, tmp_path, cli):
    (data_copy / "0XB001/cbct.nii.gz").write_bytes(b"damaged")
    args = "translate", trained, data_copy
    one = json.loads(cli(*args, tmp_path / "one", "--json").out)
    (out, _), (_, err) = sct_on(*args, tmp_path / "two", "--json", processes=2, status=2)
    assert json.loads(out)["failed"] == one["failed"] and "0XB001" in err
    assert list(json.loads(out)["patients"]) == list(one["patients"]) != []
    for name in one["patients"]:
        a, b = (sct.load(tmp_path / side / name / "sct.nii.gz").data for side in ("one", "two"))
        np.testing.assert_allclose(a, b, atol=0.1)


def test_slices_that_are_shared_out_over_devices_return_in_order(trained, patient, monkeypatch):
    model = sct.load_model(trained)
    expected = sct.translate(model, patient.cbct).data
    monkeypatch.setattr("sct.backend.lanes", lambda: jax.local_devices() * 2)
    np.testing.assert_allclose(sct.translate(model, patient.cbct).data, expected, atol=0.01)


def test_a_process_makes_only_its_own_examples(monkeypatch):
    layout, made = lay_out(2, 4), []
    monkeypatch.setattr(type(layout), "own", lambda _: ([1], [2, 3]))
    monkeypatch.setattr(jax, "make_array_from_process_local_data", lambda _, local, whole: local)
    (call,) = stepping._calls(layout, lambda *pick: made.append(pick) or np.array(pick), 2)
    assert made == [(0, 1, 2), (0, 1, 3), (1, 1, 2), (1, 1, 3)]
    assert call[0, 1, 0].tolist() == [1, 1, 2]


def test_a_bad_host_list_is_refused(cli):
    for hosts in ("two", "localhost:1,2,2"):
        assert_refused(cli("sweep", "--workdir=run", f"--hosts={hosts}"), "ADDRESS:PORT")
