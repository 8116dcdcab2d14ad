import subprocess
import sys

import pytest
from conftest import assert_refused

import sct
from sct.config import load_config


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--config.data.root=/no/such/folder"], ["/no/such/folder"]),
        (["--config.data.rot=x"], ["data.rot", "did you mean data.root"]),
        (["--config.train.keep_all", "False"], ["equals sign"]),
        (["--config.train.epochs=1.5"], ["train.epochs"]),
        (["--config.train.epochs=0"], ["at least 1"]),
        (["--config.data.split=(35,15)"], ["three counts"]),
        (["--config.data.split=(35,a,1)"], ["data.split"]),
        (["--config.loss.cycle=-1"], ["not negative"]),
        (["--config.model.generator=resnet"], ["one of fqga"]),
        (["--config=fqga_doubel"], ["no such config", "fqga_double"]),
        (["stray"], ["stray"]),
    ],
)
def test_bad_usage_gives_one_message_and_creates_nothing(flags, words, tmp_path, cli):
    assert_refused(
        cli("train", "--config=fqga_double", f"--workdir={tmp_path}/run", *flags), *words
    )
    assert not list(tmp_path.iterdir())


def test_a_mistyped_key_in_a_config_file_is_named(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "from sct.config import fqga\n"
        "def get_config():\n    config = fqga()\n    config.train.epocs = 2\n    return config\n"
    )
    assert_refused(cli("train", "--config", tmp_path / "mine.py"), "mine.py", "epocs")


def test_overrides_take_their_keys_types():
    typed = {"data.split": "[5, 2, 0]", "model.width": "1", "train.keep_all": "false"}
    config = load_config("cyclegan_m", typed)
    assert (config.data.split, config.model.width, config.train.keep_all) == ((5, 2, 0), 1.0, False)


def test_missing_paths_are_named_and_not_created(tmp_path, cli):
    gone = tmp_path / "gone"
    assert_refused(cli("sweep", "--workdir", gone), gone)
    assert_refused(cli("translate", gone, tmp_path / "a.nii", tmp_path / "b.nii"), gone)
    assert_refused(cli("evaluate", gone, gone), gone)
    assert_refused(cli("check", gone), gone)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_never_taken_over(tmp_path, cli):
    (tmp_path / "thesis.tex").write_text("precious")
    assert_refused(cli("train", "--config=fqga_single", "--workdir", tmp_path), "not a run")
    assert_refused(cli("simulate", tmp_path, "--force"), "more than simulated pairs")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_simulate_writes_a_seeded_data_set(tmp_path, cli):
    for name in "ab":
        assert (
            cli("simulate", tmp_path / name, "--patients=3", "--size=32", "--slices=4").status == 0
        )
    a, b, other = (
        sct.load(tmp_path / f"{p}/ct.nii.gz") for p in ("a/0XB001", "b/0XB001", "a/0XA000")
    )
    assert a.data.shape == (32, 32, 4)
    assert (a.data == b.data).all() and (a.data != other.data).any()


def test_help_imports_no_heavy_library():
    code = "import sys, sct.cli; assert not {'jax', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
