"""Whether two DICOM objects are of one patient. Messages hold no name or birth date."""

import unicodedata
from typing import Any

from sct.errors import InputError
from sct.findings import Code, Finding, Severity

# Anonymisers write these in place of an empty birth date.
PLACEHOLDER_DATES = ("00010101", "18000101", "19000101", "19010101")


def validate_same_patient(first: Any, second: Any) -> list[Finding]:
    """Compare two pydicom datasets. An empty attribute matches any value.

    Raises:
        InputError: If the IDs, birth dates or sexes differ, or if the names do and no birth date
            shows that this is one person.
    """
    ids, birth_dates, sexes = (
        {str(header.get(keyword) or "").strip() for header in (first, second)}
        for keyword in ("PatientID", "PatientBirthDate", "PatientSex")
    )
    if len(ids - {""}) > 1:
        raise InputError("have different patient IDs")
    if len(birth_dates - {"", *PLACEHOLDER_DATES}) > 1:
        raise InputError("are of different patients: PatientBirthDate differs")
    if sexes == {"M", "F"}:
        raise InputError("are of different patients: PatientSex differs")
    shorter, longer = sorted((_split_name(first), _split_name(second)), key=len)
    if shorter <= longer:
        return []
    if len(birth_dates) > 1 or birth_dates & {"", *PLACEHOLDER_DATES}:
        raise InputError("are of different patients: PatientName differs")
    message = "The two series have the same patient ID and birth date, but different names."
    return [Finding(Code.PATIENT_NAME_DIFFERS, Severity.REVIEW, message)]


def _split_name(header: Any) -> set[str]:
    """Return the words of PatientName, without case, accents or punctuation."""
    text = unicodedata.normalize("NFKD", str(header.get("PatientName") or "").casefold())
    letters = (c if c.isalnum() else " " for c in text if not unicodedata.combining(c))
    return set("".join(letters).split())
