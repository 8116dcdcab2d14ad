"""Finding or making a new run's patients, and deciding how each is used."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sct.data.cases import Case, find_cases, find_cts
from sct.data.phantoms import write_phantoms
from sct.data.plan import Plan, file_digest, make_plan
from sct.data.simulated import write_simulated
from sct.data.split import MIN_PATIENTS, SIDES, Split
from sct.data.survey import REGISTRATION, ct_digests
from sct.errors import InputError, about
from sct.io.files import write_json
from sct.io.images import save
from sct.runs import MADE, Run

log = logging.getLogger(__name__)
MOST_PHANTOMS = 100


def prepare_run(run: Run, config: Mapping[str, Any]) -> None:
    """Writes the config and the plan."""
    plan = None
    if not (run / "plan.json").exists():
        plan = (_qc_plan if config["family"] == "qc" else _translation_plan)(run, config)
    run.write_config(config)
    if plan:
        write_json(run / "split.json", {s: [case.id for case in getattr(plan, s)] for s in SIDES})
        write_json(run / "plan.json", plan.to_json(run.folder))


def _translation_plan(run: Run, config: Mapping[str, Any]) -> Plan:
    data, paired = config["data"], config["family"] == "unet" or config["loss"]["paired"] > 0
    source, split = data.get("source", "cbct"), Split(data["split"], config["seed"])
    root = Path(data["root"]) if data["root"] else _phantoms(run, config)
    cases = find_cts(root) if source == "simulated" else find_cases(root, source)
    # Generated pairs are right by construction, and the check compares HU, which MR lacks.
    check = data["check"] if data["root"] and source == "cbct" else "off"
    with about(root):
        plan = make_plan(cases, split, check, data["spacing_mm"], paired)
    _require_unseen(plan, config)
    return _with_simulated_cbcts(plan, run, config["seed"]) if source == "simulated" else plan


def _require_unseen(plan: Plan, config: Mapping[str, Any]) -> None:
    """A model to start from, or an estimator as a loss, hands on what it learned."""
    if path := config["model"].get("pretrained"):
        from sct.translation.model import load_model

        key, card = "model.pretrained", load_model(path).provenance
        cases = plan.validation + plan.test
    elif path := config.get("loss", {}).get("estimator"):
        from sct.qc.estimator import load_estimator

        key, card, cases = "loss.estimator", load_estimator(path).provenance, plan.test
    else:
        return
    if seen := [case.id for case in cases if _learned(card, case)]:
        raise InputError(
            f"{key} learned from {', '.join(seen)}, so they cannot be held out; "
            "take them out of the data set"
        )


def _learned(provenance: Mapping[str, Any], case: Case) -> bool:
    """Some stored models know their CTs by the files' digests."""
    known = provenance.get("cts")
    return bool(known and (ct_digests(case) | {file_digest(str(case.ct))}).intersection(known))


def _with_simulated_cbcts(plan: Plan, run: Run, seed: int) -> Plan:
    """Each held-out CT gets one CBCT, which stays the same."""
    sides: dict[str, Any] = {
        side: [
            write_simulated(case, run / f"{MADE}/simulated" / case.id, seed)
            for case in getattr(plan, side)
        ]
        for side in ("validation", "test")
    }
    return replace(plan, **sides, unused=[], simulated=True)


def _qc_plan(run: Run, config: Mapping[str, Any]) -> Plan:
    """There is no data check: a pair that agrees poorly is what an estimator must learn from."""
    data, cases, origins = config["data"], [], []
    roots = [Path(root) for root in (data["root"], data["second_root"]) if root]
    for number, root in enumerate(roots or [_phantoms(run, config)], 1):
        if Run(root).started:
            found, origin = _translate_unseen(Run(root), run / f"{MADE}/{number}")
            origins.append(origin)
        else:
            found = find_cases(root, "sct")
        if not any(case.is_pair for case in found):
            raise InputError(f"{root}: holds no patient with an sct and a ct to learn from")
        cases += [(number, case) for case in found]
    uses = Counter(case.id for _, case in cases)
    named = [replace(c, id=f"{n}/{c.id}") if uses[c.id] > 1 else c for n, c in cases]
    # One id in both sources may be one person, whose two sCTs must stay on one side.
    names = {case: given.id for case, (_, given) in zip(named, cases, strict=True)}
    split = Split(data["split"], config["seed"], data["folds"], data["fold"])
    with about(" and ".join(map(str, roots))):
        plan = make_plan(named, split, "off", data["spacing_mm"], paired=True, names=names)
    root_of = {case.id: number for case, (number, _) in zip(named, cases, strict=True)}
    return replace(
        plan,
        root_of=root_of,
        phantoms=plan.phantoms or any(origin.phantoms for origin in origins),
        simulated=plan.simulated or any(origin.simulated for origin in origins),
        generators=[digest for origin in origins for digest in origin.generators],
    )


def _phantoms(run: Run, config: Mapping[str, Any]) -> Path:
    log.info("No data.root was given: generating phantoms")
    data, root = config["data"], run / f"{MADE}/phantoms"
    source = "sct" if config["family"] == "qc" else "mr" if data.get("source") == "mr" else "cbct"
    count = min(max(MIN_PATIENTS, sum(data["split"])), MOST_PHANTOMS)
    write_phantoms(root, count, data["phantom_shape"], config["seed"], source)
    return root


def _translate_unseen(source: Run, folder: Path) -> tuple[list[Case], Plan]:
    """sCTs of the patients whom the run never trained on. The others' errors are too small."""
    from sct.translation.model import load_model
    from sct.translation.scoring import HeldOut
    from sct.workflows.watch import open_plan

    model, plan, cases = load_model(source.folder), open_plan(source), []
    unused = [case for case in plan.unused if not _learned(model.provenance, case)]
    unseen = plan.validation + plan.test + unused
    log.info("Translating the %d patients whom %s did not train on", len(unseen), source.folder)
    for case in unseen:
        patient = HeldOut.read(case)
        images = {"sct": patient.translate(model), "ct": patient.ct, "mask": patient.mask}
        files = [folder / case.id / f"{name}.nii.gz" for name in images]
        for image, file in zip(images.values(), files, strict=True):
            save(image, file)
        # It tells which fractions are one patient's.
        if (record := Path(str(case.ct)).with_name(REGISTRATION)).exists():
            shutil.copyfile(record, folder / case.id / REGISTRATION)
        cases.append(Case(case.id, *map(str, files)))  # type: ignore[arg-type]
    return cases, replace(plan, generators=[model.provenance["weights_sha256"]])
