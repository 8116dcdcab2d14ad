"""The quality-control paper's experiments: cross-validation of each pipeline, and its tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from sct.config import load_config
from sct.errors import InputError
from sct.io.files import write_bytes, write_text
from sct.qc.scoring import Rows, deviations, summarise
from sct.reports import qc_figures, qc_tables, tables
from sct.workflows.train import train_and_evaluate

# Each pipeline's config, and the kinds of sCT that it learns from and is tested on.
PIPELINES = {
    "cascade_cbct": ("qc_cbct", ("cbct",)),
    "cascade_mr": ("qc_mr", ("mr",)),
    "cascade_mixed": ("qc_mixed", ("cbct", "mr")),
    "map_cbct": ("qc_map", ("cbct",)),
    "map_mr": ("qc_map", ("mr",)),
}
Patients = dict[str, Rows]


def cross_validate(
    roots: Mapping[str, Path],
    names: Sequence[str],
    folds: int,
    overrides: Mapping[str, str],
    workdir: Path,
) -> str:
    """Trains or resumes each pipeline on each fold, and writes and returns the tables.

    A key of `overrides` that starts with `cascade.` or `map.` applies to that estimator alone.
    """
    possible = [name for name, (_, kinds) in PIPELINES.items() if roots.keys() >= set(kinds)]
    if not possible or set(names) - set(possible):
        raise InputError(
            f"with these of --cbct and --mr, the pipelines are: {', '.join(possible) or 'none'}"
        )
    # Every config is checked before the first takes its hours.
    configs = {
        n: [_config(n, roots, folds, k, overrides) for k in range(folds)] for n in names or possible
    }
    tested: dict[str, Patients] = {}
    costs = [["Pipeline", "Width", "Epochs", "Training per fold (min)"]]
    for name, by_fold in configs.items():
        results = [
            train_and_evaluate(c, workdir / name / f"fold{k}") for k, c in enumerate(by_fold)
        ]
        patients = {id_: rows for r in results for id_, rows in r["test"]["patients"].items()}
        for number, kind in enumerate(PIPELINES[name][1], 1):
            own = {
                i.removeprefix(f"{number}/"): r for i, r in patients.items() if r["root"] == number
            }
            tested[f"{name} on {kind}"] = own
        minutes = np.mean([r["training_seconds"] for r in results]) / 60
        costs.append(
            [name, str(by_fold[0]["model"]["width"]), str(results[0]["epochs"]), f"{minutes:.1f}"]
        )
    summaries = {name: summarise(patients) for name, patients in tested.items()}
    sections = {
        "Accuracy": qc_tables.medians(summaries),
        "Intervals and flags": qc_tables.flags(summaries),
        "Mixed against single": _mixed_against_single(tested),
        "Cost": costs,
        "Percentiles": qc_tables.percentiles(summaries),
    }
    parts = (f"## {title}\n\n{tables.markdown(table)}" for title, table in sections.items())
    text = "\n\n".join([f"# Quality control, cross-validated in {folds} folds", *parts]) + "\n"
    write_text(workdir / "tables.md", text)
    saturated = {
        name: deviations(patients, "predicted_hu", True) for name, patients in tested.items()
    }
    write_bytes(workdir / "deviations.png", qc_figures.deviations(saturated))
    return text


def p_values(single: Patients, mixed: Patients) -> tuple[float, float]:
    """The paper's rank-sum test on slices, and a signed-rank test on each patient's median APD.

    Both are unsaturated, since the two pipelines have different caps.
    """
    apds = [
        [np.abs(deviations({i: side[i]}, "predicted_hu", False)) for i in single]
        for side in (single, mixed)
    ]
    by_slice = stats.ranksums(*map(np.concatenate, apds))
    by_patient = stats.wilcoxon(*([np.median(each) for each in side] for side in apds), "zsplit")
    return float(by_slice.pvalue), float(by_patient.pvalue)


def _mixed_against_single(tested: Mapping[str, Patients]) -> tables.Table:
    table = [["Tested on", "p by slice (rank-sum)", "p by patient (signed-rank)"]]
    for kind in ("cbct", "mr"):
        single, mixed = (tested.get(f"cascade_{name} on {kind}") for name in (kind, "mixed"))
        table.append(
            [
                kind,
                *(
                    [f"{p:.2g}" for p in p_values(single, mixed)]
                    if single and mixed
                    else ["not run"] * 2
                ),
            ]
        )
    return table


def _config(
    name: str, roots: Mapping[str, Path], folds: int, fold: int, overrides: Mapping[str, str]
) -> dict:
    config, kinds = PIPELINES[name]
    ours, other = ("map.", "cascade.") if name.startswith("map") else ("cascade.", "map.")
    keys = {
        key.removeprefix(ours): value
        for key, value in overrides.items()
        if not key.startswith(other)
    }
    keys |= zip(
        ("data.root", "data.second_root"), (str(roots[kind]) for kind in kinds), strict=False
    )
    return load_config(config, keys | {"data.folds": str(folds), "data.fold": str(fold)}).to_dict()
