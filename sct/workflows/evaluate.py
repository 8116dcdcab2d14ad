"""Scoring one synthetic CT or a cohort, from files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from sct.data.cases import require_patients, select_deformed_cts, validate_unique_roles
from sct.errors import InputError, about
from sct.findings import Code, Finding, Severity, serialize_findings
from sct.io.images import load, load_mask
from sct.metrics import Scores, evaluate, mean_scores
from sct.workflows.batch import for_each


def evaluate_files(
    sct: Path,
    ct: Path,
    mask: Path | None = None,
    structure: str | None = None,
    series: str | None = None,
    ct_series: str | None = None,
) -> Scores:
    with ThreadPoolExecutor(1) as pool:
        loading, real = pool.submit(load, sct, series), load(ct, ct_series)
        # Contours are drawn on the real CT.
        inside, image = load_mask(mask, real, structure) if mask else None, loading.result()
    with about(", ".join(str(path) for path in (sct, ct, mask) if path)):
        return evaluate(image, real, inside)


def evaluate_cohort(sct_root: Path, ct_root: Path) -> dict[str, Any]:
    """Matches patients by id. The means are at the top, under the keys of a single result."""
    cts = select_deformed_cts(require_patients(ct_root, ("ct",)))

    def score(patient: tuple[str, dict[str, str]]) -> Scores:
        name, files = patient
        if name not in cts:
            raise InputError(f"has no ct in {ct_root}")
        mask = cts[name].get("mask") or files.get("mask")
        validate_unique_roles([files["sct"], cts[name]["ct"], mask])
        return evaluate_files(
            Path(files["sct"]), Path(cts[name]["ct"]), Path(mask) if mask else None
        )

    found = require_patients(sct_root, ("sct",))
    patients, failed = for_each({name: (name, files) for name, files in found.items()}, score)
    if not patients:
        return {"patients": {}, "failed": failed}
    scores, missing = list(patients.values()), sorted(cts.keys() - found.keys())
    findings = [
        Finding.from_json({**record, "message": f"{name}: {record['message']}"})
        for name, each in patients.items()
        for record in each["findings"]
    ]
    if missing:
        message = f"Not scored, because they have no sct: {', '.join(missing)}."
        findings.append(Finding(Code.PATIENTS_NOT_SCORED, Severity.INFO, message))
    return {
        **mean_scores(scores),
        "median": mean_scores(scores, np.median),
        "deviation": mean_scores(scores, np.std),
        **serialize_findings(findings),
        "patients": patients,
        "failed": failed,
    }
