"""Stores tiny runs of today's format, on phantoms: python tests/stored/make.py

Run it once for each new format, and never again for an old one. Later versions must open them all.
"""

import json
import shutil
import tempfile
from pathlib import Path

import sct
from sct.cli import main
from sct.runs import FORMAT

RUNS = {
    "fqga_single": {"model.width": 0.03125},
    "unet": {"model.width": 0.25, "model.levels": 2, "train.patch": 16, "train.steps": 16},
    "unet_mr": {"model.width": 0.25, "model.levels": 1, "train.patch": 16, "train.steps": 16},
    "qc_map": {"model.width": 0.125, "model.members": 2},
}
COMMON = {"data.split": "(2,1,0)", "data.phantom_shape": "(32,32,4)"}


def train_args(name, workdir, epochs):
    values = COMMON | RUNS[name] | {"train.epochs": epochs}
    flags = (f"--config.{key}={value}" for key, value in values.items())
    return ["train", f"--config={name}", f"--workdir={workdir}", *flags]


def output(run):
    """What the run's model makes of its first phantom."""
    patient = run / "made/phantoms/0XA000"
    if run.name == "qc_map":
        record = sct.assess(sct.load_estimator(run), sct.load(patient / "sct.nii.gz")).to_json()
        return [[each[key] for key in ("mae_hu", "low_hu", "high_hu")] for each in record["slices"]]
    model = sct.load_model(run)
    return sct.translate(model, sct.load(patient / f"{model.source}.nii.gz")).data.tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in RUNS:
            run = Path(folder, name)
            assert main(train_args(name, run, 1)) == 0
            Path(folder, f"{name}.json").write_text(json.dumps(output(run)))
            # These are large, and a run does without them.
            (run / "report.html").unlink()
            for extra in ("tensorboard", "reference", "sweeps"):
                shutil.rmtree(run / extra, ignore_errors=True)
        shutil.rmtree(Path(folder, "fqga_single/checkpoints/state/1"))
        shutil.make_archive(str(Path(__file__).with_name(f"format{FORMAT}")), "zip", folder)
