"""What each estimator learns from which patients, and its calibration on the others."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sct.data.cases import Case
from sct.data.plan import Plan
from sct.qc import cascade, screens
from sct.qc.assessment import signs_of
from sct.qc.calibration import Calibration, alarm_level, conformal_factor
from sct.qc.cascade import CLASSES, Cascade, Stage
from sct.qc.estimator import Estimator, Method
from sct.qc.imagenet import imagenet_start
from sct.qc.prediction import Prediction
from sct.qc.stacks import Labelled
from sct.qc.voxel_map import VoxelMap
from sct.supervised import Lesson, warm_then_falling
from sct.trees import Params

log = logging.getLogger(__name__)

# Each holds a few files open.
OPEN_PATIENTS = 32
# How often the map learns from a computed mask, which is what it gets from a user who has none.
COMPUTED_MASK_SHARE = 0.2
# Of each patient's slices, those up to this percentile of the true MAE count as sound.
SOUND_PERCENTILE = 75
ODD_SCAN_FACTOR = 3.0
Reader = Callable[..., Labelled]  # from a case, and whether to compute its mask


@dataclass(frozen=True)
class Course:
    method: Method
    lessons: dict[str, Lesson]
    trained: Sequence[Case]
    cap_hu: float
    # The estimator's parameters from each lesson's best; and by patient, those that never saw it.
    collect: Callable[[Mapping[str, Params]], Params]
    unseen: Callable[[Params], dict[Case, Params]]


def reader(spacing_mm: float, cache: Path) -> Reader:
    @functools.lru_cache(OPEN_PATIENTS)
    def read(case: Case, computed: bool = False) -> Labelled:
        return Labelled.read(case, spacing_mm, cache, computed and bool(case.mask))

    return read


def map_course(config: Mapping[str, Any], plan: Plan, read: Reader) -> Course:
    """Training and validation patients are pooled, and each member leaves one fold of them out."""
    cases, method = plan.validation + plan.train, VoxelMap(plan.extent, config["model"]["width"])
    patients = list(dict.fromkeys(plan.patient_of[case.id] for case in cases))
    members = min(config["model"]["members"], len(patients))
    folds = np.array([patients.index(plan.patient_of[case.id]) % members for case in cases])
    items, mae_hu = _slices(cases, read)

    def example(member: int, item: np.ndarray, epoch: int, rng: np.random.Generator) -> Any:
        case, computed = cases[item[0]], rng.random() < COMPUTED_MASK_SHARE
        patient = read(case, True) if computed else read(case)
        place = item[1] * len(patient.mae_hu) // len(read(case).mae_hu)
        return method.example(patient, place, config["train"]["planted"], rng)

    def unseen(params: Params) -> dict[Case, Params]:
        return {
            c: jax.tree.map(lambda x, n=n: x[n, None], params)
            for c, n in zip(cases, folds, strict=True)
        }

    lesson = Lesson(
        method,
        [items[folds[items[:, 0]] != member] for member in range(members)],
        example,
        config["train"]["batch"],
        warm_then_falling(config["train"]["learning_rate"]),
        precision=config["train"]["precision"],
    )
    cap_hu = cascade.quartile_bins(mae_hu)[-1]
    return Course(method, {"map": lesson}, cases, cap_hu, lambda best: best["map"], unseen)


def cascade_course(config: Mapping[str, Any], plan: Plan, read: Reader) -> Course:
    model, loss, train = config["model"], config["loss"], config["train"]
    items, mae_hu = _slices(plan.train, read)
    bins = cascade.PAPER_BINS.get(model["bins"]) or cascade.quartile_bins(mae_hu)
    method, within = Cascade(plan.extent, model["width"], bins), cascade.within_ranges(mae_hu, bins)
    cascade.require_examples(within, bins)

    def lesson(outputs: int, chosen: Sequence[np.ndarray], label: Any, validate: Any) -> Lesson:
        def example(member: int, item: np.ndarray, epoch: int, rng: np.random.Generator) -> Any:
            patient = read(plan.train[item[0]])
            return method.example(patient.stack, item[1], rng), label(
                patient.mae_hu[item[1]], member
            )

        network = method.network(outputs)
        return Lesson(
            Stage(network, loss["l1"], loss["l2"], loss["penalty"] == "sum"),
            chosen,
            example,
            train["batch"],
            lambda done: np.full_like(done, train["learning_rate"]),
            validate,
            imagenet_start(model["pretrained"], network) if model["pretrained"] else None,
            precision=train["precision"],
        )

    def accuracy(classifier: Params) -> np.ndarray:
        patients = list(map(read, plan.validation))
        predicted = np.concatenate(
            [method.classify(classifier, method.images(p.stack)) for p in patients]
        )
        true = cascade.classes_of(np.concatenate([p.mae_hu for p in patients]), bins)
        return np.array([cascade.weighted_accuracy(predicted, true)])

    def closeness(regressors: Params) -> np.ndarray:
        """Minus each regressor's mean squared error in its own range."""
        squares: list[list[float]] = [[] for _ in range(CLASSES)]
        for patient in map(read, plan.validation):
            images, true = method.images(patient.stack), np.minimum(patient.mae_hu, bins[-1])
            for chosen, own in enumerate(cascade.within_ranges(patient.mae_hu, bins)):
                if own.any():
                    squares[chosen] += list(
                        (method.regress(regressors, images[own], chosen) - true[own]) ** 2
                    )
        return -np.array([np.mean(each or 0) for each in squares])

    lessons = {
        "classifier": lesson(
            CLASSES, [items], lambda mae, _: cascade.classes_of(mae, bins), accuracy
        ),
        "regressors": lesson(1, [items[own] for own in within], method.offset_of, closeness),
    }
    return Course(
        method,
        lessons,
        plan.train,
        bins[-1],
        dict,
        lambda params: dict.fromkeys(plan.validation, params),
    )


def calibrate(
    course: Course, params: Params, plan: Plan, read: Reader, provenance: dict[str, Any]
) -> tuple[Estimator, dict[Case, np.ndarray]]:
    """The estimator, and the predicted MAEs of the patients that calibrated it."""
    cases = plan.train + plan.validation
    unseen, maes = course.unseen(params), {case: np.array(read(case).mae_hu) for case in cases}
    # Without their voxels, so that memory doesn't grow with the patients.
    predictions = {
        case: replace(course.method.predict(own, read(case).stack), error_hu=None)
        for case, own in unseen.items()
    }
    predicted = {case: prediction.mae_hu for case, prediction in predictions.items()}
    usual = _usual({case: screens.describe(read(case).stack) for case in cases}, plan)
    scores: dict[str, list[np.ndarray]] = {}
    for case in usual:
        # The signs that need no network can be calibrated on training patients too.
        prediction = predictions.get(case, Prediction(maes[case]))
        # A cohort has real failures too, and they must not set the alarms.
        sound = maes[case] <= np.percentile(maes[case], SOUND_PERCENTILE)
        signs = signs_of(read(case).stack, prediction, _of_others(usual, case, plan))
        for name, values in signs.items():
            scores.setdefault(name, []).append(values[sound])
    alarms = {name: alarm_level(name, values) for name, values in scores.items()}
    known = np.concatenate(list(usual.values()))
    patients = [
        [case for case in predicted if plan.patient_of[case.id] == patient]
        for patient in dict.fromkeys(plan.patient_of[case.id] for case in predicted)
    ]
    true, ours = (
        [np.concatenate([values[case] for case in cases]) for cases in patients]
        for values in (maes, predicted)
    )
    calibration = Calibration(
        conformal_factor(true, ours), len(patients), float(course.cap_hu), alarms
    )
    return Estimator(
        course.method, plan.spacing_mm, calibration, provenance, params, known
    ), predicted


def _usual(described: dict[Case, np.ndarray], plan: Plan) -> dict[Case, np.ndarray]:
    """Leaves out scans far from all others. One such would make any scan look familiar."""
    distances = {
        case: np.median(screens.novelty(rows, _of_others(described, case, plan)))
        for case, rows in described.items()
    }
    limit = ODD_SCAN_FACTOR * max(1, np.median(list(distances.values())))
    if odd := [case.id for case, distance in distances.items() if distance > limit]:
        log.warning(
            "Unlike the other sCTs, so not taken as examples of sound ones: %s", ", ".join(odd)
        )
    return {case: rows for case, rows in described.items() if case.id not in odd}


def _of_others(described: Mapping[Case, np.ndarray], case: Case, plan: Plan) -> np.ndarray:
    patient = plan.patient_of[case.id]
    return np.concatenate([x for c, x in described.items() if plan.patient_of[c.id] != patient])


def _slices(cases: Sequence[Case], read: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Each slice as its case's number and its place in that, and its true MAE."""
    maes = [np.array(read(case).mae_hu) for case in cases]
    items = [(number, place) for number, each in enumerate(maes) for place in range(len(each))]
    return np.array(items), np.concatenate(maes)
