import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import REPOSITORY, TINY, assert_refused, train_args
from faults import exchange

import sct
from sct.config import load_config, shipped
from sct.data.phantoms import write_phantoms
from sct.runs import Run
from sct.translation import training
from sct.workflows.experiment import Experiment


def saved(workdir, series="states", second=False):
    """The bytes of each checkpoint in a series."""
    store = Experiment.open(Run(workdir)).store
    like = store.shapes if series == "states" else store.shapes.params["generator"]
    checkpoints = getattr(store, series)[second]
    return {
        number: b"".join(x.tobytes() for x in jax.tree.leaves(checkpoints.restore(number, like)))
        for number in checkpoints.numbers()
    }


def read(path):
    return json.loads(path.read_text())


def test_a_run_holds_what_it_should(trained):
    split, results = read(trained / "split.json"), read(trained / "results.json")
    records = Run(trained).records()
    assert [record["patient"] for record in records] == split["train"]
    assert all(record["steps"] == 8 and record["seconds"] > 0 for record in records)
    assert records[-1]["generator"] < records[0]["generator"]
    assert list(results["test"]["patients"]) == split["test"]
    assert list(saved(trained)) == [2, 3] and list(saved(trained, "generators")) == [1, 2, 3]
    scores = {int(path.stem): read(path)["mae"] for path in trained.glob("validation/*")}
    assert results["checkpoint"] == min(scores, key=scores.get)
    assert len(list(trained.glob("reference/*.png"))) == 3
    assert b"loss/discriminator_cbct" in next(trained.glob("tensorboard/*")).read_bytes()
    for name in ("report.html", "results.json", "model/model.json"):
        assert "simulated phantoms" in (trained / name).read_text()


def test_results_equal_what_the_commands_give(trained, data_set, cli, tmp_path):
    ((name, scores),) = read(trained / "results.json")["test"]["patients"].items()
    assert cli("translate", trained, data_set, tmp_path).status == 0
    image, folder = tmp_path / name / "sct.nii.gz", data_set / name
    result = cli(
        "evaluate", image, folder / "ct.nii.gz", "--mask", folder / "mask.nii.gz", "--json"
    )
    assert json.loads(result.out) == scores["sct"]
    assert scores["input"]["mae"] < 400


@pytest.mark.parametrize("config", [n for n in shipped() if not n.startswith(("qc", "unet"))])
@pytest.mark.usefixtures("lax_convolutions", "no_drawing")
def test_every_config_trains_and_translates(config, patient, tmp_path, cli, monkeypatch):
    write_phantoms(data_set := tmp_path / "data", 3, (32, 32, 2), seed=0)
    epochs = min(2, load_config(config).train.epochs)

    def train(name):
        # With a width of its own, it shares no compiled step with tests of the fast convolutions.
        flags = f"--config.train.epochs={epochs}", "--config.data.split=(2,1,0)"
        flags += "--config.model.width=0.03125", "--config.data.check=off"
        return cli(*train_args(data_set, tmp_path / name, *flags, config=config))

    assert train("straight").status == 0
    last, save = max(saved(tmp_path / "straight")), training.Store.save

    def interrupt(store, number, passes):
        if number == last:
            store.generators[-1].save(number, training.ct_generator(passes[0]))
            raise KeyboardInterrupt
        save(store, number, passes)

    # Between them these have every schedule, dropout and the pool.
    if config in ("fqga_single", "fqga_single_twice", "cyclegan_multi"):
        with monkeypatch.context() as patch:
            patch.setattr(training.Store, "save", interrupt)
            assert train("resumed").status == 130
        assert train("resumed").status == 0
        assert saved(tmp_path / "resumed") == saved(tmp_path / "straight")
    result = sct.translate(sct.load_model(tmp_path / "straight"), patient.cbct)
    assert result.shares_grid(patient.cbct) and result.data.std() > 0


def test_more_epochs_continue_from_the_last_patient(run_copy, data_set, tmp_path, cli):
    longer = "--config.train.epochs=2"
    assert "already finished" in cli(*train_args(data_set, run_copy)).err
    assert "Resuming after checkpoint 3 of 6" in cli(*train_args(data_set, run_copy, longer)).err
    cli(*train_args(data_set, tmp_path / "straight", longer, "--config.train.keep_all=true"))
    straight = saved(tmp_path / "straight")
    assert list(straight) == [1, 2, 3, 4, 5, 6] and straight[6] == saved(run_copy)[6]
    assert "already finished" in cli(*train_args(data_set, run_copy)).err
    assert_refused(cli(*train_args(data_set, run_copy, "--config.train.epochs=1")), "train.epochs")


def test_first_passes_of_training_twice_equal_plain_sem(trained, data_set, tmp_path, cli):
    assert cli(*train_args(data_set, tmp_path, config="fqga_single_twice")).status == 0
    first, second = saved(tmp_path, "generators"), saved(tmp_path, "generators", second=True)
    assert first == saved(trained, "generators") and saved(tmp_path) == saved(trained)
    assert all(second[number] != first[number] for number in (1, 2, 3))
    model = sct.load_model(tmp_path)
    exported = b"".join(x.tobytes() for x in jax.tree.leaves(model.params))
    assert exported == second[model.provenance["checkpoint"]]


def test_shuffled_epochs_decay_over_their_second_half():
    recipe = training.Recipe.from_config(load_config("cyclegan_multi").to_dict())
    rates = [stage.rate for stage in recipe.stages([])]
    assert rates[:100] == [2e-4] * 100
    np.testing.assert_allclose(np.diff([*rates[99:], 0]), -2e-4 / 101)


def test_a_nan_loss_stops_the_run_and_keeps_the_checkpoint(
    trained, run_copy, data_set, cli, monkeypatch
):
    shuffled = training.shuffled
    monkeypatch.setattr(
        training, "shuffled", lambda *a: shuffled(*a).map(lambda x: x._replace(ct=x.ct * np.nan))
    )
    result = cli(*train_args(data_set, run_copy, "--config.train.epochs=2"))
    assert result.status == 1 and "NaN" in result.err and "checkpoint 3 is kept" in result.err
    assert saved(run_copy) == saved(trained)


@pytest.mark.parametrize("damage", ["cut", "flipped bits", "missing"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(
    damage, trained, run_copy, data_set, cli
):
    newest = run_copy / "checkpoints/state/3"
    file = max(newest.rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "flipped bits" else content[:1000])
    if damage == "missing":
        file.unlink()
    args = train_args(data_set, run_copy, "--config.train.epochs=2")
    assert_refused(cli(*args), newest, "damaged")
    shutil.move(newest, run_copy.parent)
    assert cli(*args).status == 0
    assert saved(run_copy, "generators")[3] == saved(trained, "generators")[3]


def test_a_changed_config_or_changed_data_is_refused(data_copy, tmp_path, cli):
    assert cli(*train_args(data_copy, tmp_path / "run")).status == 0
    changed = train_args(data_copy, tmp_path / "run", "--config.seed=1", "--config.loss.cycle=2")
    assert_refused(cli(*changed), "seed", "loss.cycle")
    name = read(tmp_path / "run/split.json")["train"][0]
    exchange(data_copy / name / "ct.nii.gz", data_copy / name / "cbct.nii.gz")
    assert_refused(cli(*train_args(data_copy, tmp_path / "run", "--config.train.epochs=2")), name)


def test_two_runs_cannot_share_a_folder(run_copy, data_set, cli):
    with Run(run_copy).locked():
        assert_refused(cli(*train_args(data_set, run_copy)), "another process")


def test_with_no_data_it_trains_on_phantoms_and_the_run_can_move(tmp_path, cli):
    args = "train", "--config=fqga_single", *TINY, "--config.data.phantom_shape=(32,32,4)"
    assert "simulated phantoms" in cli(*args, "--workdir", tmp_path / "a").err
    (tmp_path / "a").rename(tmp_path / "b")
    assert cli(*args, "--workdir", tmp_path / "b", "--config.train.epochs=2").status == 0


def test_flagged_pairs_are_in_the_log_and_as_text_in_the_report(data_copy, tmp_path, cli):
    folder = (data_copy / "0XA000").rename(data_copy / "<b>$x_$")
    exchange(folder / "ct.nii.gz", folder / "cbct.nii.gz")
    assert "<b>$x_$ is left out" in cli(*train_args(data_copy, tmp_path / "run")).err
    assert "<td>&lt;b&gt;$x_$</td><td>the CBCT and" in (tmp_path / "run/report.html").read_text()


@pytest.mark.usefixtures("lax_convolutions", "no_drawing")
def test_unpaired_training_needs_no_pair_at_all(data_copy, tmp_path, cli):
    for index, folder in enumerate(sorted(data_copy.iterdir())):
        (folder / ("ct.nii.gz" if index < 2 else "cbct.nii.gz")).unlink()
    narrow = "--config.model.width=0.03125"
    assert (
        cli(*train_args(data_copy, tmp_path / "run", narrow, config="cyclegan_single")).status == 0
    )
    assert sct.load_model(tmp_path / "run").provenance["checkpoint"] == 4
    assert_refused(cli(*train_args(data_copy, tmp_path / "paired")), "at least 3")


def test_a_sweep_replaces_the_model_only_when_forced(run_copy, cli):
    args = "sweep", "--workdir", run_copy, "--first=1", "--last=1", "--metric=paper.ssim"
    chosen = sct.load_model(run_copy).provenance["checkpoint"]
    assert "Paper SSIM" in cli(*args).out
    assert sct.load_model(run_copy).provenance["checkpoint"] == chosen != 1
    assert (run_copy / "sweeps/1-1-paper.ssim/curves.png").exists()
    cli(*args, "--force")
    assert sct.load_model(run_copy).provenance["checkpoint"] == 1
    assert read(run_copy / "results.json")["checkpoint"] == 1
    assert_refused(cli("sweep", "--workdir", run_copy, "--first=9"), "1 to 3")


def test_the_papers_tables_are_written(data_set, tmp_path):
    rows = "fqga_single", "fqga_single_twice"
    script = REPOSITORY / "experiments/reproduce_fqga.py"
    flags = f"--workdir={tmp_path}", f"--config.data.root={data_set}", *TINY
    subprocess.run([sys.executable, script, *rows, *flags], check=True)
    text = (tmp_path / "tables.md").read_text()
    mae = read(tmp_path / "fqga_single/results.json")["test"]["mean"]["sct"]["mae"]
    assert f"{mae:.1f} (" in text and "not run" in text and "all 2 remaining patients" in text
    assert (tmp_path / "pictures.png").exists()
