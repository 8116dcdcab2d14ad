"""The page that a physicist signs off."""

import datetime
import importlib.metadata
from pathlib import Path
from typing import Any

import numpy as np

from sct.data.density import density
from sct.pipelines.translation import PipelineResources, TranslationResult
from sct.preprocessing.geometry import bounding_box, crop, onto_grid, stored_slice_indices, to_axial
from sct.reports import figures, patient_figures
from sct.reports.pages import write_page
from sct.reports.tables import Table
from sct.reports.viewer import viewer_data
from sct.translation.inference import source_of
from sct.volume import AIR_HU, Volume

# No name and no birth date.
HEADER = {
    "Patient ID": "PatientID",
    "Series": "SeriesDescription",
    "Series date": "SeriesDate",
    "Series UID": "SeriesInstanceUID",
}


def write_report(
    path: Path,
    resources: PipelineResources,
    scan: Volume,
    outcome: TranslationResult,
    aim: str,
    mask: Path | None,
) -> None:
    body, planning, assessment = outcome.body, outcome.planning, outcome.assessment
    kind = source_of(resources.models).upper()
    axial = to_axial(outcome.sct)
    inside = body.mask_on(axial)
    box = bounding_box(inside | (axial.data > AIR_HU))
    sct, indices = crop(axial, box), stored_slice_indices(scan)[box[0]]
    source = onto_grid(body.image, sct).data
    images = {kind: source, "sCT": sct.data} | ({"CT": planning.ct.hu[box]} if planning else {})
    predicted = assessment.error_volume if assessment else None
    error = onto_grid(predicted, sct, fill=0).data if predicted else None
    filled = planning.extended[box] if planning and planning.extended.any() else None
    compared = (inside & planning.ct.measured if planning else inside)[box]
    slices = {each.index: each for each in assessment.slices} if assessment else {}
    worst = max(slices.values(), key=lambda s: (s.flagged, s.mae_hu)).index if slices else None
    viewer = viewer_data(source, sct.data, error, filled) | {
        "first": indices.tolist().index(worst) if slices else len(indices) // 2,
        "captions": [_caption(index, slices.get(index)) for index in indices.tolist()],
        "aspect": np.divide(*(sct.spacing_mm * sct.data.shape)[:0:-1]),
    }
    write_page(
        path,
        "patient.html",
        title="Synthetic CT report",
        outcome=outcome,
        kind=kind,
        viewer=viewer,
        sagittal=assessment
        and patient_figures.sagittal(
            sct, indices, assessment.slices, assessment.limits.review_hu or 0
        ),
        densities=figures.densities(
            {name: density(hu[compared]) for name, hu in images.items() if name != "MR"}
        ),
        thickness=patient_figures.thickness(outcome.thickness),
        aim=aim,
        hu_table=resources.table.name,
        tissues=planning and _tissues(outcome),
        phantoms=any(
            x.provenance["phantoms"] for x in (*resources.models, resources.estimator) if x
        ),
        provenance=_provenance(resources, scan, mask),
    )


def _caption(index: int, predicted: Any) -> str:
    if not predicted:
        return f"Slice {index}"
    text = (
        f"Slice {index}: predicted MAE {'at least ' * predicted.at_least}{predicted.mae_hu:.0f} HU "
        f"(90% interval {predicted.low_hu:.0f} to {predicted.high_hu:.0f})"
    )
    return f"{text}. Flagged: {'; '.join(predicted.reasons)}" if predicted.flagged else text


def _tissues(outcome: TranslationResult) -> Table:
    rows = (
        [t.name, *(f"{x:.0f}" for x in (t.cm3, t.ct_hu, t.sct_hu, t.sct_hu - t.ct_hu, t.limit_hu))]
        for t in (outcome.planning.consistency.tissues if outcome.planning else ())
    )
    return [["Tissue", "cm³", "Planning CT (HU)", "sCT (HU)", "Difference", "Limit"], *rows]


def _provenance(resources: PipelineResources, scan: Volume, mask: Path | None) -> Table:
    header = scan.source.header if scan.source else {}
    rows = [[name, str(header.get(key))] for name, key in HEADER.items() if header.get(key)]
    size = "×".join(map(str, scan.data.shape))
    rows.append(["Grid", f"{size} voxels of {'×'.join(f'{mm:.2f}' for mm in scan.spacing_mm)} mm"])
    rows.append(["Body", "the given mask" if mask else "computed from the scan"])
    named: list[tuple[str, Any]] = [("Model", model) for model in resources.models]
    named.append(("Estimator", resources.estimator))
    for name, each in named:
        if each:
            rows.append([f"{name}, trained on", each.provenance["trained_on"]])
            rows.append([f"{name}, SHA-256", each.provenance["weights_sha256"]])
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("sct-jax", "jax", "flax"))
    made = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
    return [["Item", "Value"], *rows, ["Versions", ", ".join(versions)], ["Made", made]]
