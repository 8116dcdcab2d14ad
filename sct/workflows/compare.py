"""The FQGA paper's experiments: several configs on one split, and their tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from sct import config as configs
from sct.data.plan import Plan
from sct.errors import InputError
from sct.io.files import read_json, write_bytes, write_json, write_text
from sct.metrics import Scores, mean_scores
from sct.reports import figures, tables
from sct.runs import Run
from sct.translation.model import load_model
from sct.translation.scoring import HeldOut
from sct.workflows.outcomes import assess
from sct.workflows.train import train_and_evaluate

# "config+objective" is that config under another family's loss weights.
OBJECTIVES = {"paired": configs.fqga, "cyclegan": configs.cyclegan}
SEM_ROWS = ("cyclegan_single", "cyclegan_m", "fqga_single", "fqga_double")
SECTIONS = {
    "5.1 CycleGAN with and without SEM": ("cyclegan_single", "cyclegan_multi", "cyclegan_multi_1"),
    "7.1 FQGA against CycleGAN": ("fqga_single_20", "cyclegan_multi"),
    "8.1 Ablations": ("cyclegan_1res", "cyclegan_disc_20", "cyclegan_gen_20", "fqga_single_20"),
    "9.1 Trained with SEM": SEM_ROWS,
    "14.6 Variations": ("fqga_single", "fqga_single_twice", "fqga_double", "fqga_triple"),
    "Each architecture under each objective": (
        "fqga_single",
        "cyclegan_single+paired",
        "fqga_single+cyclegan",
        "cyclegan_single",
    ),
}
ALL_ROWS = tuple(dict.fromkeys(row for rows in SECTIONS.values() for row in rows))
UNTRANSLATED = "untranslated CBCT"
PICTURED_PATIENTS = 3
Patients = dict[str, dict[str, Scores]]  # by patient, then `sct` or `input`


def compare(rows: Sequence[str], overrides: Mapping[str, str], workdir: Path) -> str:
    """Trains or resumes each row in its own folder, and writes and returns the tables."""
    # Every config is checked before the first takes its hours.
    resolved = {row: _row_config(row, overrides) for row in rows}
    if any(not config["data"]["split"][2] for config in resolved.values()):
        raise InputError("a comparison needs test patients; see data.split")
    runs = {row: Run(workdir.absolute() / _label(row)) for row in rows}
    for row, run in runs.items():
        run.require_compatible(resolved[row])
    results = {_label(r): train_and_evaluate(resolved[r], run.folder) for r, run in runs.items()}
    plans = [Plan.from_json(read_json(run / "plan.json"), run.folder) for run in runs.values()]
    if not plans[0].test or any(plan.test != plans[0].test for plan in plans):
        raise InputError(f"{workdir}: the runs have no test patients in common to compare on")
    text = _tables(results, plans[0], workdir)
    write_text(workdir / "tables.md", text)
    write_bytes(workdir / "pictures.png", _pictures(list(results), plans[0], workdir))
    return text


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% percentile interval of the mean, resampling patients."""
    if len(values) < 2:
        return values[0], values[0]
    result = stats.bootstrap([values], np.mean, method="percentile", rng=np.random.default_rng(0))
    return result.confidence_interval


def _label(row: str) -> str:
    name, plus, objective = row.partition("+")
    return Path(name).stem + plus + objective


def _row_config(row: str, overrides: Mapping[str, str]) -> dict[str, Any]:
    name, _, objective = row.partition("+")
    if objective and objective not in OBJECTIVES:
        raise InputError(f"{row}: the objective must be one of {', '.join(OBJECTIVES)}")
    weights = OBJECTIVES[objective]().loss.items() if objective else ()
    return configs.load_config(
        name, {f"loss.{k}": str(v) for k, v in weights} | {**overrides}
    ).to_dict()


def _tables(results: Mapping[str, Any], plan: Plan, workdir: Path) -> str:
    tested = {row: result["test"]["patients"] for row, result in results.items()}
    sections = {"All runs": _table(list(results), results, tested)}
    sections |= {title: _table(rows, results, tested) for title, rows in SECTIONS.items()}
    remaining = {
        row: tested[row] | _unused_scores(Run(workdir / row), plan)
        for row in SEM_ROWS
        if row in results
    }
    count = len(plan.test) + len(plan.unused)
    sections[f"9.2 On all {count} remaining patients"] = _table(SEM_ROWS, results, remaining)
    heading = (
        f"Trained on {next(iter(results.values()))['trained_on']}, and tested on "
        f"{len(plan.test)}. Intervals are 95%, by bootstrap over patients."
    )
    parts = (f"## {title}\n\n{tables.markdown(table)}" for title, table in sections.items())
    return "\n\n".join(["# The FQGA paper's experiments", heading, *parts]) + "\n"


def _table(
    rows: Sequence[str], results: Mapping[str, Any], scores: Mapping[str, Patients]
) -> tables.Table:
    def cells(patients: Patients, key: str) -> list[str]:
        each = [patient[key] for patient in patients.values()]
        mean, (low, high) = mean_scores(each), bootstrap_interval([s["mae"] for s in each])
        interval = f"{mean['mae']:.1f} ({low:.1f} to {high:.1f})"
        return [interval, *(tables.cell(mean, metric) for metric in tables.PAPER)]

    paper = [tables.METRICS[metric][0] for metric in tables.PAPER]
    table = [["Model", "Masked MAE (HU)", *paper, "Generator parameters", "Training (min)"]]
    for row in rows:
        if row in scores:
            millions, seconds = (
                results[row]["generator_parameters"],
                results[row]["training_seconds"],
            )
            costs = [f"{millions / 1e6:.2f} M", f"{seconds / 60:.1f}"]
            table.append([row, *cells(scores[row], "sct"), *costs])
        else:
            table.append([row, "not run", *[""] * 6])
    if scores:
        table.append([UNTRANSLATED, *cells(next(iter(scores.values())), "input"), "", ""])
    return table


def _unused_scores(run: Run, plan: Plan) -> Patients:
    """The patients outside the split, scored once for each exported model."""
    path = run / f"remaining/{read_json(run / 'results.json')['checkpoint']:04}.json"
    if not path.exists():
        model = load_model(run.folder)
        write_json(path, {case.id: assess(model, case).scores for case in plan.unused})
    return read_json(path)


def _pictures(rows: Sequence[str], plan: Plan, workdir: Path) -> bytes:
    pictures = []
    for patient in map(HeldOut.read, plan.test[:PICTURED_PATIENTS]):
        made = {row: patient.translate(load_model(workdir / row)) for row in rows}
        images = {"CBCT": patient.source, **made, "CT": patient.ct}
        pictures.append((patient.id, {k: patient.middle_slice(v) for k, v in images.items()}))
    return figures.pictures(pictures)
