"""Translating a volume with a trained model, or with several."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sct import slicewise
from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.imaging.artifacts import find_metal
from sct.imaging.inspection import inspect_scan
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.imaging.scan import Body, find_body, validate_not_synthetic
from sct.models.architecture import Architecture
from sct.preprocessing.geometry import onto_grid, to_axial
from sct.preprocessing.intensity import WINDOW_HU, to_hu
from sct.preprocessing.padding import extent_for, pad, unpadded
from sct.provenance import Provenance, compute_checksum
from sct.translation.cues import Stack
from sct.translation.model import Model
from sct.translation.regression import Regressor
from sct.volume import AIR_HU, Source, Volume

log = logging.getLogger(__name__)
# Of a resampled pixel, which must be body for it to count as such.
LEAST_SHARE = 0.25


def translate(model: Model | Sequence[Model], volume: Volume, mask: Volume | None = None) -> Volume:
    """Return the synthetic CT of a scan, in HU on its grid. Outside the body it is air.

    Args:
        model: One model, or an ensemble whose results are averaged.
        volume: A CBCT or an MR.
        mask: The body, on any grid. By default it is computed.

    Returns:
        A volume whose `provenance.findings` are also logged as warnings.
    """
    models = [model] if isinstance(model, Model) else model
    validate_not_synthetic(volume, "the scan")
    body = find_body(volume, mask, source_of(models))
    findings = list_findings(models, volume, body, has_given_mask=mask is not None)
    for finding in findings:
        log.warning(finding.message)
    return attach_provenance(translate_together(models, body), volume, body, models, findings)


def source_of(models: Sequence[Model]) -> str:
    if len(sources := {model.source for model in models}) != 1:
        raise InputError("an ensemble needs at least one model, and all for CBCT or all for MR")
    return sources.pop()


def list_findings(
    models: Sequence[Model], scan: Volume, body: Body, has_given_mask: bool
) -> list[Finding]:
    """Return the findings about `scan`, and about how `models` process it."""
    kind = source_of(models)
    findings = inspect_scan(scan, body, kind, has_given_mask)
    if body.offset:
        message = f"The CBCT is stored with an offset of {body.offset:+.0f}, which was removed."
        findings.append(Finding(Code.INTENSITY_OFFSET, Severity.INFO, message))
    for spacing_mm in sorted({body.working_spacing(model.spacing_mm) for model in models} - {0}):
        subject = "correction" if kind == "cbct" else "sCT"
        message = f"The {subject} was computed at {spacing_mm:.2f} mm, the model's pixel spacing."
        findings.append(Finding(Code.MODEL_SPACING, Severity.INFO, message))
    return findings


def attach_provenance(
    sct: Volume,
    scan: Volume,
    body: Body,
    models: Sequence[Model],
    findings: Sequence[Finding],
    planning_ct: Source | None = None,
) -> Volume:
    """Return `sct` on the grid of `scan`, with the record of how it was made."""
    result = onto_grid(sct, scan)
    axial = to_axial(result)
    header = planning_ct.header if planning_ct else {}
    series = [str(header.get(f"{level}InstanceUID") or "") for level in ("Study", "Series")]
    provenance = Provenance(
        findings=tuple(findings),
        model_digests=tuple(model.provenance.get("weights_sha256", "") for model in models),
        is_simulated=scan.is_simulated,
        body_mask=body.mask_on(axial),
        checksum=compute_checksum(axial.data),
        planning_series=tuple(series) if all(series) else (),
    )
    return replace(result, provenance=provenance)


def translate_together(models: Sequence[Model], body: Body) -> Volume:
    total = functools.reduce(np.add, (translate_body(model, body).data for model in models))
    return body.image.with_data(np.divide(total, len(models), dtype=np.float32))


def translate_body(model: Model, body: Body) -> Volume:
    spacing_mm, stored = body.working_spacing(model.spacing_mm), body.image.data
    hu = np.minimum(stored, WINDOW_HU[1])
    seen = _at_spacing(replace(body, image=body.image.with_data(hu)), spacing_mm)
    result = _predict(model, seen)
    if spacing_mm and model.source == "mr":
        result = _back(result, seen, body)
    elif spacing_mm:
        # Resampling the correction, not the result, keeps the scan's own detail.
        result = hu + _back(result - seen.image.data, seen, body)
    np.clip(result, *WINDOW_HU, out=result)
    if model.source == "cbct":
        np.copyto(result, stored, where=find_metal(stored))
    np.copyto(result, AIR_HU, where=~body.mask)
    return body.image.with_data(result)


def _at_spacing(body: Body, spacing_mm: float) -> Body:
    """The air outside the mask does not bleed in, for the mask may end in tissue."""
    if not spacing_mm:
        return body
    image, share = body.at(spacing_mm), body.resampled(body.mask, spacing_mm)
    if not (mask := share >= LEAST_SHARE).any():
        raise InputError(f"the body is smaller than the model's pixels of {spacing_mm:.1f} mm")
    hu = np.where(mask, (image.data - AIR_HU) / np.maximum(share, LEAST_SHARE), 0) + AIR_HU
    return replace(body, image=image.with_data(hu), mask=mask)


def _back(values: np.ndarray, seen: Body, body: Body) -> np.ndarray:
    """Interpolates between the voxels of the mask alone."""
    total, weight = (
        onto_grid(seen.image.with_data(x), body.image, fill=0).data
        for x in (values * seen.mask, seen.mask)
    )
    return np.asarray(total / np.maximum(weight, 1e-6))


def _predict(model: Model, body: Body) -> np.ndarray:
    hu = body.image.data
    if isinstance(model.architecture, Regressor):
        stack = Stack(hu, body.mask, body.image.spacing_mm, estimate_soft_tissue_hu(hu))
        return model.architecture.predict(model.params, stack)
    result = hu.copy()
    result[body.filled] = translate_slices(model, hu[body.filled])
    return result


def translate_slices(model: Model, hu: np.ndarray) -> np.ndarray:
    """(slices, rows, columns) in HU, through a GAN's generator."""
    assert isinstance(model.architecture, Architecture)
    size, generator = (hu.shape[1], hu.shape[2]), model.architecture.build_generator()
    extent = extent_for(size, model.extent)
    result = slicewise.apply(generator, model.params, hu, lambda some: pad(some, extent)[..., None])
    return to_hu(result[:, *unpadded(size, extent), 0])
