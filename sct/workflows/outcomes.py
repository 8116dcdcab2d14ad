"""A translation model's scores on held-out patients, and their part of a training report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sct.data.cases import Case
from sct.data.plan import Plan
from sct.metrics import Scores, mean_scores
from sct.reports import figures, tables
from sct.translation.model import Model
from sct.translation.scoring import HeldOut

NAMES = {"sct": "sCT", "input": "CBCT", "water": "Water"}


@dataclass(frozen=True)
class Outcome:
    """One patient's scores, and by image what the report draws."""

    id: str
    scores: dict[str, Scores]  # of the `sct`, and of the `input` or, for MR, of `water`
    slices: dict[str, np.ndarray]
    densities: dict[str, np.ndarray]


def assess(model: Model, case: Case) -> Outcome:
    patient = HeldOut.read(case)
    images = {case.kind.upper(): patient.source, "sCT": patient.translate(model), "CT": patient.ct}
    name, baseline = ("water", patient.water) if case.kind == "mr" else ("input", patient.source)
    return Outcome(
        case.id,
        {"sct": patient.score(images["sCT"]), name: patient.score(baseline)},
        {name: patient.middle_slice(image) for name, image in images.items()},
        {name: patient.density(image) for name, image in images.items() if name != "MR"},
    )


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    means = {key: mean_scores([o.scores[key] for o in outcomes]) for key in outcomes[0].scores}
    return {"mean": means, "patients": {outcome.id: outcome.scores for outcome in outcomes}}


def scored_part(outcomes: Sequence[Outcome], plan: Plan) -> dict[str, Any]:
    if not outcomes:
        return {"shown": None}
    summary = summarise(outcomes)
    ranked = sorted(outcomes, key=lambda outcome: outcome.scores["sct"]["mae"])
    examples = [ranked[index] for index in sorted({0, len(ranked) // 2, len(ranked) - 1})]
    columns = [(key, metric) for metric in ("mae", "psnr", "ssim") for key in summary["mean"]]
    return {
        "shown": {"side": "test" if plan.test else "validation", **summary},
        "means": tables.by_column({NAMES[key]: mean for key, mean in summary["mean"].items()}),
        "patients": [
            ["Patient", *(f"{NAMES[key]} {tables.METRICS[m][0]}" for key, m in columns)],
            *([o.id, *(tables.cell(o.scores[key], m) for key, m in columns)] for o in outcomes),
        ],
        "pictures": figures.pictures(
            [(o.id, {**o.slices, "sCT - CT": o.slices["sCT"] - o.slices["CT"]}) for o in examples]
        ),
        "densities": figures.densities(
            {n: np.mean([o.densities[n] for o in outcomes], 0) for n in outcomes[0].densities}
        ),
    }


def data_part(config: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    data = config["data"]
    checked = data["root"] and data.get("source", "cbct") == "cbct" and data["check"] != "off"
    flagged = [["Patient", "Finding", "Action"], *(list(f.values()) for f in plan.flagged)]
    return {"checked": checked, "flagged": flagged}
