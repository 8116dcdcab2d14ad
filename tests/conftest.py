import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from exports import export, series
from matplotlib.figure import Figure

import sct.ops  # noqa: F401
from sct import backend
from sct.checkpoints import Checkpoints
from sct.cli import main
from sct.data.phantoms import phantom, write_phantoms

REPOSITORY = Path(__file__).parents[1]
PUBLIC_DATA = REPOSITORY.parent / "shared" / "data"
TINY = ["--config.model.width=0.0625", "--config.data.split=(3,1,1)"]
SMALL_UNET = [
    *("--config.model.width=0.375", "--config.model.levels=2", "--config.train.patch=16"),
    *("--config.train.epochs=2", "--config.train.steps=48", "--config.train.batch=4"),
]
SMALL_QC = ["--config.model.width=0.5", "--config.model.members=2", "--config.train.epochs=2"]

# The networks here are tiny, so compiling takes far longer than running. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
backend.configure()


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip(f"needs the public test images in {PUBLIC_DATA}")
    return PUBLIC_DATA


@pytest.fixture
def lax_convolutions(monkeypatch):
    """The accelerators' path, which compiles several times faster. test_ops.py equates the two."""
    monkeypatch.setattr(sys.modules["sct.ops.conv"], "_on_cpu", lambda: False)


@pytest.fixture
def no_drawing(monkeypatch):
    """Figures are built, but rendering them takes longer than a tiny run."""
    monkeypatch.setattr(Figure, "savefig", lambda *args, **options: None)


@pytest.fixture
def cli(capfd):
    def run(*args):
        capfd.readouterr()
        status = main(list(map(str, args)))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@contextlib.contextmanager
def interrupted_at_checkpoint(last):
    save = Checkpoints.save

    def interrupt(store, number, tree):
        if number == last:
            raise KeyboardInterrupt
        save(store, number, tree)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save", interrupt)
        yield


def assert_refused(result, *words):
    """Exit status 2, and one message that holds all `words`."""
    assert result.status == 2, result.err
    assert result.err.count("error: ") == 1 and "Traceback" not in result.err
    message = result.err.partition("error: ")[2]
    assert all(str(word) in message for word in words), message


@pytest.fixture(scope="session")
def data_set(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "phantoms"
    write_phantoms(root, 6, (36, 32, 8), seed=0)
    return root


@pytest.fixture
def data_copy(data_set, tmp_path):
    return shutil.copytree(data_set, tmp_path / "data")


def train_args(root, workdir, *extra, config="fqga_single"):
    flags = [f"--config={config}", f"--workdir={workdir}", f"--config.data.root={root}"]
    return ["train", *flags, *TINY, *extra]


@pytest.fixture(scope="session")
def trained(data_set, tmp_path_factory):
    """A finished run that no test may change."""
    workdir = tmp_path_factory.mktemp("runs") / "run"
    assert main(train_args(data_set, workdir)) == 0
    return workdir


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="session")
def patient():
    cbct, ct, mask = phantom((36, 32, 8), np.random.default_rng(99))
    return SimpleNamespace(cbct=cbct, ct=ct, mask=mask)


def run_page(text):
    """Runs a page's `sct` commands with small networks, and returns how many there were."""
    lines = re.findall(r"^sct ([^#\n]*)", "".join(text.split("```")[1::2]), re.MULTILINE)
    for line in lines:
        sizes = {
            "=qc_map": SMALL_QC,
            "=unet": SMALL_UNET,
            "=fqga": [*TINY, "--config.data.spacing_mm=12"],
        }
        small = next((flags for config, flags in sizes.items() if config in line), ())
        allowed = (0, 3) if "--qc" in line or line.startswith("qc") else (0,)
        assert main([*shlex.split(line), *small]) in allowed, line
    return len(lines)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the commissioning page's commands have run."""
    folder, shape = tmp_path_factory.mktemp("site"), (56, 56, 12)
    write_phantoms(folder / "cts", 14, shape, 0)
    for file in [*folder.glob("cts/*/cbct.nii.gz"), *folder.glob("cts/*/mask.nii.gz")]:
        file.unlink()
    for number in range(1, 7):
        cbct, ct, _ = phantom(shape, np.random.default_rng(number))
        export(series(cbct), folder / f"exports/patient{number}/cbct")
        export(series(ct), folder / f"exports/patient{number}/ct")
    with contextlib.chdir(folder):
        run_page((REPOSITORY / "docs/commissioning.md").read_text())
    return folder
