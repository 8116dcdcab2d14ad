"""Typed findings about a scan or a result, and the one rule that turns them into a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal

Verdict = Literal["pass", "review", "fail"]


class Severity(StrEnum):
    INFO = auto()
    REVIEW = auto()
    FAIL = auto()


class Code(StrEnum):
    """The values are public, and are stored in sCT files. See docs/findings.md."""

    # Reading and writing.
    SLICES_RESAMPLED = auto()
    IMAGE_IGNORED = auto()
    NAN_BACKGROUND = auto()
    OUTPUT_RESAMPLED = auto()
    POSITION_ASSUMED = auto()
    # The scan.
    INTENSITY_OFFSET = auto()
    FOV_TRUNCATION = auto()
    EMPTY_SLICES = auto()
    METAL = auto()
    DENSE_MATTER_EXCLUDED = auto()
    MASK_OMITS_BODY = auto()
    MODEL_SPACING = auto()
    # The planning CT.
    PATIENT_NAME_DIFFERS = auto()
    REGISTRATION_IGNORED = auto()
    REGISTRATION_OTHER_IMAGES = auto()
    NO_CLINICAL_MATCH = auto()
    REGISTRATION_APPLIED = auto()
    BONE_MATCH_DIFFERS = auto()
    ANATOMY_UNCONFIRMED = auto()
    FOV_EXTENDED = auto()
    HU_MISMATCH = auto()
    REGIONAL_HU_MISMATCH = auto()
    # The estimator.
    ESTIMATOR_SPACING = auto()
    ESTIMATOR_SIMULATED = auto()
    ESTIMATOR_OTHER_MODEL = auto()
    SCT_MODIFIED = auto()
    FLAGGED_SLICES = auto()
    FLAGGED_FRACTION = auto()
    PREDICTED_ERROR = auto()
    # Scoring.
    PARTIAL_COVERAGE = auto()
    UNMASKED = auto()
    METRIC_UNDEFINED = auto()
    PATIENTS_NOT_SCORED = auto()


# These report the outcome of a check, so they are listed under `reasons` and not under `notes`.
CHECK_RESULT_CODES = frozenset(
    {
        Code.HU_MISMATCH,
        Code.REGIONAL_HU_MISMATCH,
        Code.ESTIMATOR_SIMULATED,
        Code.ESTIMATOR_OTHER_MODEL,
        Code.FLAGGED_SLICES,
        Code.FLAGGED_FRACTION,
        Code.PREDICTED_ERROR,
    }
)


@dataclass(frozen=True)
class Finding:
    code: Code
    severity: Severity
    message: str

    def to_json(self) -> dict[str, str]:
        return {"code": self.code.value, "severity": self.severity.value, "message": self.message}

    @classmethod
    def from_json(cls, record: Mapping[str, str]) -> "Finding":
        return cls(Code(record["code"]), Severity(record["severity"]), str(record["message"]))


def decide_verdict(findings: Iterable[Finding], has_estimate: bool) -> Verdict | None:
    """Return the highest severity. Without an error estimate there is no `pass`, only None."""
    severities = {finding.severity for finding in findings}
    if Severity.FAIL in severities:
        return "fail"
    if Severity.REVIEW in severities:
        return "review"
    return "pass" if has_estimate else None


def list_reasons(findings: Iterable[Finding]) -> list[str]:
    """Return the messages of the findings that prevent a `pass`, the most severe first."""
    ordered = sorted(findings, key=lambda finding: finding.severity != Severity.FAIL)
    return list(dict.fromkeys(each.message for each in ordered if each.severity != Severity.INFO))


def list_notes(findings: Iterable[Finding]) -> list[str]:
    """Return the messages of the findings that describe the input and how it was processed."""
    return [finding.message for finding in findings if finding.code not in CHECK_RESULT_CODES]


def serialize_findings(findings: Iterable[Finding]) -> dict[str, Any]:
    """Return the JSON keys `notes` and `findings`."""
    findings = list(findings)
    return {"notes": list_notes(findings), "findings": [each.to_json() for each in findings]}
