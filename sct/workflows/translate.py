"""The CBCT-to-sCT pipeline from files to files, for one scan or a dataset."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar
from urllib.request import pathname2url

from sct import hosts
from sct.data.cases import find_cases, is_data_set, require_patients, validate_unique_roles
from sct.errors import InputError, about
from sct.findings import Code, Finding, Severity, list_notes
from sct.hu_table import GENERIC, read_hu_table
from sct.imaging.scan import Body, find_body, validate_not_synthetic
from sct.io.files import atomic
from sct.io.images import image_suffix, load, load_mask, save, validate_image_output
from sct.io.outputs import reserve_outputs, validate_output_path
from sct.pipelines.translation import (
    PipelineResources,
    PlanningCt,
    TranslationResult,
    run_translation_pipeline,
)
from sct.preprocessing.geometry import is_oblique
from sct.qc.assessment import Limits
from sct.qc.estimator import load_estimator
from sct.reports.pages import write_page
from sct.reports.tables import Table
from sct.translation.inference import source_of
from sct.translation.model import load_model
from sct.volume import Volume
from sct.workflows import sidecars
from sct.workflows.batch import for_each, validate_batch_registration
from sct.workflows.targets import find_beams

log = logging.getLogger(__name__)
SCANS = {"cbct": "a CBCT", "mr": "an MR"}


@dataclass(frozen=True)
class TranslationRequest:
    source: Path
    output: Path
    tags: Mapping[str, str] = field(default_factory=dict)
    mask: Path | None = None
    structure: str | None = None
    series: str | None = None
    planning_ct: Path | None = None
    ct_series: str | None = None
    registration: str | None = None
    patient_position: str | None = None
    report: Path | None = None
    target: str | None = None
    target_structure: str | None = None
    implicit_report: Path | None = None  # where a dataset's patient has a report, if any

    SINGLE_SCAN_OPTIONS: ClassVar = (
        *("mask", "structure", "series", "ct_series", "target", "target_structure"),
    )
    OPTIONS: ClassVar = (
        *SINGLE_SCAN_OPTIONS,
        *("planning_ct", "registration", "patient_position", "report"),
    )

    @property
    def inputs(self) -> list[Path | None]:
        files = (Path(text) for text in (self.target, self.registration) if text)
        return [self.source, self.mask, self.planning_ct, *files]

    @property
    def outputs(self) -> list[Path]:
        filled_mask = self.planning_ct and sidecars.get_filled_mask_path(self.output)
        return [path for path in (self.output, self.report, filled_mask) if path]

    @property
    def uses_position(self) -> bool:
        return bool(self.report or self.target or not image_suffix(self.output))


def load_resources(
    models: Sequence[Path],
    estimator: Path | None,
    limits: Limits,
    table: Path | None,
    precision: str,
) -> PipelineResources:
    resources = PipelineResources(
        models=[load_model(model, precision) for model in models],
        estimator=load_estimator(estimator) if estimator else None,
        limits=limits,
        table=read_hu_table(table) if table else GENERIC,
    )
    for model in resources.models:
        log.info("The model was trained on %s", model.provenance["trained_on"])
    if resources.estimator:
        log.info("The estimator was trained on %s", resources.estimator.provenance["trained_on"])
    return resources


def translate_files(
    resources: PipelineResources, request: TranslationRequest, force: bool
) -> dict[str, Any]:
    """Return the JSON of one scan, or for a dataset its `patients` and those that `failed`."""
    kind = source_of(resources.models)
    if request.planning_ct and kind == "mr":
        raise InputError("--planning-ct needs a CBCT: sct cannot register a CT to an MR")
    if request.report and request.report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{request.report}: a report's name must end in .html")
    if not is_data_set(request.source, (*SCANS, "ct")):
        return hosts.by_leader(lambda: _translate_scan(resources, request, force))

    patients = _create_patient_requests(request, kind)
    with contextlib.ExitStack() as stack:

        def validate_all() -> None:
            for each in patients.values():
                _validate_request(each, force)
                if request.report and request.report.resolve() == each.outputs[1].resolve():
                    raise InputError(f"{request.report}: is also the report of one patient")
            inputs = [path for each in patients.values() for path in each.inputs]
            stack.enter_context(reserve_outputs(filter(None, [request.report]), force, inputs))

        def translate_patient(each: TranslationRequest) -> dict[str, Any]:
            validate_unique_roles([each.source, each.mask, each.planning_ct])
            return _translate_scan(resources, each, force)

        hosts.by_leader(validate_all)
        done, failed = for_each(patients, translate_patient)
        result = {"patients": done, "failed": failed}
        if request.report and hosts.leads():
            reports = {name: patients[name].report for name in done}
            _write_summary(request.report, summarize_patients(result), reports)
    return result


def summarize_patients(result: Mapping[str, Any]) -> Table:
    def create_row(name: str, record: Mapping[str, Any]) -> list[str]:
        mae = f"{record['mae_hu']:.0f}" if "mae_hu" in record else ""
        remarks = record.get("reasons", [])[:1] or record["notes"][:1]
        return [name, record.get("verdict", "not checked"), mae, *(remarks or [""])]

    return [
        ["Patient", "Verdict", "Predicted MAE (HU)", "First remark"],
        *(create_row(*item) for item in result["patients"].items()),
        *([name, "not translated", "", message] for name, message in result["failed"].items()),
    ]


def _write_summary(path: Path, table: Table, reports: Mapping[str, Any]) -> None:
    links = {name: pathname2url(os.path.relpath(to, path.parent)) for name, to in reports.items()}
    write_page(path, "patients.html", title="Synthetic CTs", rows=table, links=links)


def _create_patient_requests(
    request: TranslationRequest, kind: str
) -> dict[str, TranslationRequest]:
    root = request.source
    for option in TranslationRequest.SINGLE_SCAN_OPTIONS:
        if getattr(request, option):
            raise InputError(f"{root}: is a data set, so give no --{option.replace('_', '-')}")
    validate_batch_registration(root, request.registration)
    if image_suffix(request.output):
        raise InputError(f"{root}: is a data set, so give an output directory")
    cases = find_cases(root, kind)
    if not any(case.source for case in cases):
        raise InputError(f"{root}: no patient has {SCANS[kind]}, which this model takes")
    cts = require_patients(request.planning_ct, ("ct",)) if request.planning_ct else {}
    requests = {}
    for case in cases:
        directory = request.output / case.id
        # A patient who lacks a scan fails by name, rather than vanishing from the summary.
        ct = request.planning_ct and cts.get(case.id, {}).get(
            "ct", request.planning_ct / case.id / "ct"
        )
        requests[case.id] = replace(
            request,
            source=Path(case.source or Path(case.files[0]).parent / kind),
            # Only DICOM has tags.
            output=directory / ("sct" if request.tags else "sct.nii.gz"),
            mask=Path(case.mask) if case.mask else None,
            planning_ct=Path(ct) if ct else None,
            report=request.report and directory / "report.html",
            implicit_report=directory / "report.html",
        )
    return requests


def _validate_request(request: TranslationRequest, force: bool) -> None:
    if request.patient_position and not request.uses_position:
        raise InputError("--patient-position needs --target, --report or DICOM output")
    if request.tags.get("PatientPosition") and request.patient_position:
        raise InputError("give --patient-position or --tag PatientPosition, not both")
    for path in request.outputs:
        validate_output_path(path, force=True, inputs=request.inputs)
    validate_image_output(request.output, bool(request.tags))
    if request.report and request.output.resolve() in request.report.resolve().parents:
        raise InputError(f"{request.report}: lies in the output, which may hold only its slices")
    if request.planning_ct:
        sidecars.validate_filled_mask(request.output)
    if request.report and request.implicit_report:
        sidecars.validate_patient_report(request.report)
    for path in request.outputs:
        validate_output_path(path, force)


def _translate_scan(
    resources: PipelineResources, request: TranslationRequest, force: bool
) -> dict[str, Any]:
    _validate_request(request, force)
    with reserve_outputs(request.outputs, force):
        scan = load(request.source, request.series)
        position = _get_position(request, scan)
        _create_tags(request, "review", scan)  # rejects an invalid tag before the long work
        body = _find_body(request, scan, source_of(resources.models))
        planning_ct = None
        if request.planning_ct:
            from sct.workflows.prepare import read_planning_ct

            planning_ct = PlanningCt(
                *read_planning_ct(
                    request.planning_ct, request.ct_series, request.registration, scan, body
                )
            )
            log.info(planning_ct.alignment.describe())
        beams, target_description = None, ""
        if request.report or request.target:
            beams, target_description = find_beams(
                request.target, request.target_structure, scan, body, planning_ct, position
            )
        with about(request.source):
            result = run_translation_pipeline(
                resources,
                scan,
                body,
                has_given_mask=request.mask is not None,
                planning_ct=planning_ct,
                beams=beams,
                extra_findings=_list_output_findings(request, scan, position),
            )
        for note in list_notes(result.findings):
            log.warning(note)
        return _write_results(resources, request, scan, result, target_description)


def _find_body(request: TranslationRequest, scan: Volume, kind: str) -> Body:
    mask = load_mask(request.mask, scan, request.structure) if request.mask else None
    with about(request.source):
        validate_not_synthetic(scan, "it")
        # Only DICOM records a modality. A dataset's files are named after theirs.
        if (name := request.source.name.lower().partition(".")[0]) in SCANS.keys() - {kind}:
            raise InputError(f"is named as {SCANS[name]}, and this model takes {SCANS[kind]}")
        return find_body(scan, mask, kind)


def _get_position(request: TranslationRequest, scan: Volume) -> str | None:
    stored = scan.source.header.get("PatientPosition") if scan.source else None
    return request.patient_position or request.tags.get("PatientPosition") or stored or None


def _list_output_findings(
    request: TranslationRequest, scan: Volume, position: str | None
) -> list[Finding]:
    findings = []
    if not image_suffix(request.output) and is_oblique(scan):
        message = "The scan is oblique, so the DICOM series is resampled to axial slices."
        findings.append(Finding(Code.OUTPUT_RESAMPLED, Severity.INFO, message))
    if request.uses_position and not position:
        message = "The file gives no patient position, so HFS is assumed; see --patient-position."
        findings.append(Finding(Code.POSITION_ASSUMED, Severity.INFO, message))
    return findings


def _write_results(
    resources: PipelineResources,
    request: TranslationRequest,
    scan: Volume,
    result: TranslationResult,
    target_description: str,
) -> dict[str, Any]:
    record = {"output": str(request.output), **result.to_json()}
    with contextlib.ExitStack() as stack:
        # These appear only after the sCT has.
        if request.report:
            from sct.workflows.patient_report import write_report

            staged = stack.enter_context(atomic(request.report))
            write_report(staged, resources, scan, result, target_description, request.mask)
        if result.planning:
            path = sidecars.get_filled_mask_path(request.output)
            staged = stack.enter_context(atomic(path))
            sidecars.write_filled_mask(staged, request.output, result.planning.extended, scan)
            record["filled_mask"] = str(path)
        save(result.sct, request.output, _create_tags(request, result.verdict, scan))
        sidecars.remove_outdated(request.output, request.implicit_report)
    log.info("Wrote %s", " and ".join(map(str, filter(None, (request.output, request.report)))))
    return record


def _create_tags(request: TranslationRequest, verdict: str | None, scan: Volume) -> dict[str, str]:
    """Return the DICOM attributes to set. The series description holds the verdict."""
    if image_suffix(request.output):
        return {}
    from sct.io.dicom.series_writer import parse_tags

    tags = {**request.tags, "PatientPosition": _get_position(request, scan) or "HFS"}
    parts = [verdict and f"QC {verdict.upper()}", request.tags.get("SeriesDescription")]
    if any(parts):
        tags["SeriesDescription"] = ", ".join(filter(None, parts))
    parse_tags(tags, scan.source is not None)
    return tags
