"""Which patients a run uses and how. It is decided once, and kept with the run."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sct.data.cases import Case
from sct.data.check import Finding, check_pairs
from sct.data.split import MIN_PATIENTS, SIDES, Split, group_by_patient, split_patients
from sct.data.survey import Scan, Summary, original_ct, survey
from sct.errors import InputError
from sct.io.files import list_files
from sct.io.images import read_simulation_kind
from sct.preprocessing.padding import Size

log = logging.getLogger(__name__)
ALL_SIDES = (*SIDES, "unused")


@dataclass(frozen=True)
class Plan:
    train: list[Case]
    validation: list[Case]
    test: list[Case]
    unused: list[Case]
    flagged: list[dict[str, str]]  # id, reason, and the action taken
    extent: Size  # the largest training body, in pixels
    spacing_mm: tuple[float, float]  # the range of training spacings within a slice
    slices: list[int]  # of each training case
    phantoms: bool
    files: dict[str, str]  # the digest of every file that the run reads
    patient_of: dict[str, str]  # by case, the first case of the same patient
    root_of: dict[str, int]  # by case, from 1, where a run has several
    simulated: bool = False  # whether CBCTs were simulated from real CTs
    generators: Sequence[str] = ()  # the hashes of the models that made an estimator's sCTs

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], folder: Path) -> "Plan":
        pairs = {key: tuple(stored[key]) for key in ("extent", "spacing_mm")}
        sides = {side: [Case(**case) for case in stored[side]] for side in ALL_SIDES}
        fields: dict[str, Any] = {**stored, **sides, **pairs}
        return cls(**fields).map_paths(lambda path: folder / path)

    def to_json(self, folder: Path) -> dict[str, Any]:
        """Paths inside `folder`, the run's, become relative so that the run can be moved."""
        relative = self.map_paths(lambda p: p.relative_to(folder) if folder in p.parents else p)
        return dataclasses.asdict(relative)

    def map_paths(self, change: Callable[[Path], Path]) -> "Plan":
        def moved(case: Case) -> Case:
            roles = (role for role in ("source", "ct", "mask", "ct_mask") if getattr(case, role))
            paths: dict[str, Any] = {r: str(change(Path(getattr(case, r)))) for r in roles}
            return replace(case, **paths)

        sides: dict[str, Any] = {side: list(map(moved, getattr(self, side))) for side in ALL_SIDES}
        return replace(
            self, **sides, files={str(change(Path(f))): d for f, d in self.files.items()}
        )

    def list_changed_files(self, under: Path | None = None) -> list[str]:
        """Return the files that are missing or changed, optionally only those `under` a root."""
        return [
            file
            for file, digest in self.files.items()
            if (under is None or under in Path(file).parents)
            and file_digest(file) != digest
            # Stored digests of format 3 may include hidden files.
            and file_digest(file, include_hidden=True) != digest
        ]

    def verify_files(self) -> None:
        if changed := self.list_changed_files():
            raise InputError(
                f"missing or changed since this run began: {', '.join(changed)}; "
                "restore the data, or train in a new folder"
            )


def make_plan(
    cases: Sequence[Case],
    split: Split,
    check: str,
    spacing_mm: float,
    paired: bool,
    names: Mapping[Case, str] | None = None,
) -> Plan:
    """Cases that share an image, or one of the `names`, are one patient."""
    log.info("Reading %d patients", len(cases))
    seen = _read_all(cases)
    pairs = {case: summary for case, summary in seen.items() if case.is_pair}
    findings = {} if check == "off" else check_pairs(pairs)
    mismatches = [f"{case.id}: {each.mismatch}" for case, each in pairs.items() if each.mismatch]
    if mismatches and check == "off":
        raise InputError("\n  ".join(["these pairs cannot be used:", *mismatches]))
    sound, lone, flagged = _triage(cases, findings, check == "repair", paired)
    seen |= _read_all([case for case in sound + lone if case not in seen])
    if shifted := [c.ct for c in sound if c.aligned and seen[c].scans["ct"].offset]:
        raise InputError(f"not in HU, but stored with an offset: {', '.join(map(str, shifted))}")
    images = {
        case: {scan.digest for scan in seen[case].scans.values()} | original_ct(case)
        for case in sound + lone
    }
    for case in images.keys() & (names := names or {}).keys():
        images[case].add(names[case])
    patients = group_by_patient(sound, images)
    sides: dict[str, Any] = _assign(patients, lone, images, split)
    if not paired:
        sides["train"] = [_unaligned(case) for case in sides["train"]]
    by_file = {getattr(c, role): scan for c in sound + lone for role, scan in seen[c].scans.items()}
    scans = [
        [by_file[f] for f in (c.source, c.ct)[: 1 if c.aligned else 2]] for c in sides["train"]
    ]
    used = [case for side in SIDES for case in sides[side]]
    extent, spacings = _geometry([scan for case in scans for scan in case], spacing_mm)
    made = {read_simulation_kind(Path(case.files[0]).parent) for case in used}
    return Plan(
        **sides,
        flagged=flagged,
        extent=extent,
        spacing_mm=spacings,
        slices=[max(scan.shape[0] for scan in case) for case in scans],
        phantoms="phantom" in made,
        simulated="cbct" in made,
        files={file: file_digest(file) for case in used for file in case.files},
        root_of={},
        patient_of={case.id: patient[0].id for patient in patients for case in patient},
    )


def _read_all(cases: Sequence[Case]) -> dict[Case, Summary]:
    summaries, unreadable = survey(cases)
    if unreadable:
        raise InputError("\n  ".join(["these files cannot be used:", *unreadable.values()]))
    return summaries


def _assign(
    patients: list[list[Case]], lone: list[Case], images: Mapping[Case, set[str]], split: Split
) -> dict[str, list[Case]]:
    """Splits the patients who have pairs. Single images can only be trained on."""
    if lone and len(patients) < MIN_PATIENTS:
        log.warning("Too few pairs to validate or test on: the last checkpoint is the model")
        pairs = [case for patient in patients for case in patient]
        sides = {"train": pairs, "validation": [], "test": [], "unused": []}
    else:
        sides = split_patients(patients, split)
    held_out = {d for side in ALL_SIDES[1:] for case in sides[side] for d in images[case]}
    lone = [case for case in lone if not images[case] & held_out]
    return sides | {"train": _match_up(sides["train"], lone)}


def _triage(
    cases: Sequence[Case], findings: Mapping[Case, Finding], repair: bool, paired: bool
) -> tuple[list[Case], list[Case], list[dict[str, str]]]:
    """Sorts cases into sound pairs, single images for unpaired training, and a list of actions."""
    faults = {finding.id: finding for finding in findings.values() if finding.verdict != "ok"}
    pairs, lone, flagged = [], [], []
    for case in cases:
        fault = faults.get(case.id)
        if case.is_pair and not fault:
            pairs.append(case)
            continue
        if fault and fault.repaired and repair:
            action = "repaired in memory"
            pairs.append(fault.repaired)
        elif not paired and (not fault or fault.images_sound):
            action = "used unpaired"
            lone += [Case(case.id, source=case.source, mask=case.mask)] if case.source else []
            lone += (
                [Case(case.id, ct=case.ct, mask=None if fault else case.mask)] if case.ct else []
            )
        else:
            action = "left out"
        if fault or paired:
            reason = fault.reason if fault else f"has {'no' if case.source else 'only a'} CT"
            log.warning("%s is %s: %s", case.id, action, reason)
            flagged.append({"id": case.id, "reason": reason, "action": action})
    lost = sum(entry["action"] == "left out" and entry["id"] in faults for entry in flagged)
    if 3 * lost > len(findings):
        raise InputError(
            f"{lost} of {len(findings)} pairs fail the data check, which is over a third; "
            "see `sct check`, or set data.check to repair or off"
        )
    return pairs, lone, flagged


def _unaligned(case: Case) -> Case:
    return replace(case, aligned=False, ct_mask=case.mask) if case.aligned else case


def _match_up(pairs: Sequence[Case], lone: Sequence[Case]) -> list[Case]:
    """Gives every single image a partner, reusing those of the rarer kind."""
    cbcts, cts = [c for c in lone if c.source], [c for c in lone if c.ct]
    count = max(len(cbcts), len(cts))
    if not (cbcts or pairs) or not (cts or pairs):
        raise InputError(f"holds no {'CT' if cbcts else 'CBCT'} to train on")
    partners = zip(itertools.cycle(cbcts or pairs), itertools.cycle(cts or pairs))
    return [*pairs] + [
        Case(f"{a.id}+{b.id}", a.source, b.ct, a.mask, aligned=False, ct_mask=b.mask)
        for a, b in itertools.islice(partners, count)
    ]


def _geometry(scans: Sequence[Scan], spacing_mm: float) -> tuple[Size, tuple[float, float]]:
    sizes = np.array([scan.shape[1:] for scan in scans])
    spacings = np.array([scan.spacing_mm[1:] for scan in scans])
    if spacing_mm:
        sizes, spacings = np.ceil(sizes * spacings / spacing_mm), np.array([spacing_mm])
    height, width = sizes.max(0)
    return (int(height), int(width)), (float(spacings.min()), float(spacings.max()))


def file_digest(image: str, include_hidden: bool = False) -> str:
    """Of a file, or of the files of a DICOM folder."""
    digest = hashlib.sha256()
    path = Path(image)
    files = [path, *sorted(path.rglob("*"))] if include_hidden else list_files(path)
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.hexdigest()
