"""The commands. A docstring here is the command's help."""

import dataclasses
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from sct.cli.shell import VERDICT_FAIL
from sct.errors import InputError

# Each option that has no effect without one of some others. A command checks those that it has.
REQUIRED_OPTIONS = {
    "structure": ("mask",),
    "ct_series": ("planning_ct",),
    "registration": ("planning_ct",),
    "target_structure": ("target",),
    "hu_table": ("target", "report"),
    **dict.fromkeys(("review_hu", "fail_hu", "fail_share", "tolerance"), ("qc",)),
}
PHANTOM_DEFAULTS = {"patients": 60, "size": 64, "slices": 16}


def validate_options(args: Namespace) -> None:
    for option, required in REQUIRED_OPTIONS.items():
        if getattr(args, option, None) is None or required[0] not in args:
            continue
        if not any(getattr(args, name) for name in required):
            flags = " or ".join(f"--{name}" for name in required)
            raise InputError(f"--{option} needs {flags}".replace("_", "-"))


def train(args: Namespace) -> None:
    """Train a model, or resume its training."""
    from sct import hosts
    from sct.workflows.resumption import resolve_config
    from sct.workflows.train import train_and_evaluate

    workdir = args.workdir or Path("runs", Path(args.config).stem)
    config = hosts.by_leader(lambda: resolve_config(args.config, args.overrides, workdir))
    results = train_and_evaluate(config, workdir)
    print(f"Trained on {results['trained_on']}.")
    if config["family"] == "qc":
        shown = results["test"] or results["validation"]
        apds = (f"{name} {s['apd'][2]:.1f} HU" for name, s in shown["unsaturated"].items())
        print(f"Median APD on {len(shown['patients'])} unseen patients: {', '.join(apds)}")
    elif test := results["test"]:
        names = {"sct": "sCT", "input": "CBCT", "water": "water"}
        maes = (f"{names[key]} {mean['mae']:.1f} HU" for key, mean in test["mean"].items())
        print(f"Masked MAE on {len(test['patients'])} test patients: {', '.join(maes)}")
    elif validation := results["validation"]:
        print(f"Masked MAE on the validation patients: {validation['mae']:.1f} HU")


def sweep(args: Namespace) -> None:
    """Score a run's checkpoints on its validation patients."""
    from sct.reports.tables import markdown
    from sct.workflows.train import sweep_run

    result = sweep_run(args.workdir, args.first, args.last, args.metric, args.force)
    print(markdown(result.table))
    print(f"Best by {result.metric}: checkpoint {result.best}. Curves are in {result.folder}")


def translate(args: Namespace) -> int:
    """Turn a CBCT or MR into a synthetic CT, and check it."""
    from sct.reports.tables import markdown, tabulate_thickness
    from sct.workflows.batch import raise_failures
    from sct.workflows.translate import (
        TranslationRequest,
        load_resources,
        summarize_patients,
        translate_files,
    )

    models = [args.model, *args.ensemble]
    resources = load_resources(models, args.qc, _limits(args), args.hu_table, args.precision)
    options = {name: getattr(args, name) for name in TranslationRequest.OPTIONS}
    request = TranslationRequest(args.input, args.output, dict(args.tag), **options)
    result = translate_files(resources, request, args.force)
    patients = result.get("patients", {"": result})
    if args.json:
        _print_json(result)
    elif "patients" in result:
        print(markdown(summarize_patients(result), numeric=False))
    else:
        if "verdict" in result:
            mae = f": predicted MAE {result['mae_hu']:.0f} HU" if args.qc else ""
            print(result["verdict"] + mae, *result["reasons"], sep="\n  ")
        if args.target:
            print(markdown(tabulate_thickness(result["thickness"])))
    raise_failures(result.get("failed", {}), len(patients))
    return VERDICT_FAIL * any(each.get("verdict") == "fail" for each in patients.values())


def qc(args: Namespace) -> int:
    """Predict the error of a synthetic CT that has no real CT, and give a verdict."""
    from sct.workflows.qc import check_file

    choices = args.force, args.mask, args.structure, args.series
    result = check_file(args.qc_model, args.sct, args.out_dir, _limits(args), *choices)
    if args.json:
        _print_json(result.to_json())
    else:
        print(
            f"{result.verdict}: predicted MAE {result.mae_hu:.0f} HU", *result.reasons, sep="\n  "
        )
    return VERDICT_FAIL if result.verdict == "fail" else 0


def evaluate(args: Namespace) -> None:
    """Score a synthetic CT against the real one, or a cohort of them."""
    from sct.data.cases import is_data_set
    from sct.io.files import write_text
    from sct.io.images import image_suffix
    from sct.io.outputs import reserve_outputs
    from sct.reports.tables import by_column, markdown, to_csv
    from sct.workflows.batch import raise_failures
    from sct.workflows.evaluate import evaluate_cohort, evaluate_files

    is_cohort = is_data_set(args.sct, ("sct",))
    inputs = [] if is_cohort else [args.sct, args.ct, args.mask]
    if args.csv and image_suffix(args.csv):
        raise InputError(f"--csv {args.csv}: is the name of an image file")
    with reserve_outputs(filter(None, [args.csv]), args.force, inputs):
        if is_cohort:
            _refuse_for_cohort(args, args.sct, "mask", "series", "ct_series")
            scores = evaluate_cohort(args.sct, args.ct)
            if not (patients := scores["patients"]):
                raise_failures(scores["failed"], 0)
            mean = f"Mean of {len(patients)}"
            columns = {mean: scores, "Deviation": scores["deviation"], "Median": scores["median"]}
        else:
            choices = args.structure, args.series, args.ct_series
            scores = evaluate_files(args.sct, args.ct, args.mask, *choices)
            patients, columns = {args.sct.name: scores}, {"Value": scores}
        if args.csv:
            write_text(args.csv, to_csv("patient", patients))
    if args.json:
        _print_json(scores)
    else:
        print(markdown(by_column(columns)), *scores["notes"], sep="\n")
    raise_failures(scores.get("failed", {}), len(patients))


def prepare(args: Namespace) -> None:
    """Register a CT to a CBCT and write a training pair, or do so for a folder of patients."""
    from sct.workflows import prepare
    from sct.workflows.batch import raise_failures

    if args.ct is None:
        _refuse_for_cohort(args, args.cbct, "mask", "series", "ct_series")
        result = prepare.prepare_cohort(
            args.cbct, args.out_dir, args.registration, args.deformable, args.force
        )
    else:
        choices = args.structure, args.series, args.ct_series, args.registration
        paths = prepare.PairPaths(args.cbct, args.ct, args.mask, *choices)
        result = prepare.prepare(paths, args.out_dir, args.deformable, args.force)
    if args.json:
        _print_json(result)
    raise_failures(result.get("failed", {}), len(result.get("patients", ())))


def check(args: Namespace) -> None:
    """Find swapped, reversed, misfiled and faulty pairs in a data set."""
    from sct.data.check import check_data_set

    findings = check_data_set(args.root, args.reference)
    if args.json:
        _print_json({"patients": [finding.to_json() for finding in findings]})
        return
    for finding in findings:
        if finding.verdict != "ok" or finding.slices:
            print(f"{finding.id}: {finding.verdict}: {finding.reason}")
        if finding.repair:
            print(f"  repair: {finding.repair}")
    print(f"{sum(f.verdict == 'ok' for f in findings)} of {len(findings)} patients are ok.")


def simulate(args: Namespace) -> None:
    """Write pairs with simulated CBCTs: of generated phantoms, or of your own CTs."""
    from sct.workflows.simulate import simulate_cts, simulate_phantoms

    given = {name: x for name in PHANTOM_DEFAULTS if (x := getattr(args, name)) is not None}
    if args.ct and given:
        raise InputError(f"--{next(iter(given))} is for phantoms, and has no effect with --ct")
    count, size, slices = (PHANTOM_DEFAULTS | given).values()
    if min(count, slices) < 1 or not 16 <= size <= 1024 or args.seed < 0:
        raise InputError("--patients and --slices start at 1, --seed at 0; --size is 16 to 1024")
    if args.ct:
        simulate_cts(args.ct, args.output, args.seed, args.force)
    else:
        simulate_phantoms(args.output, count, (size, size, slices), args.seed, args.force)


def _limits(args: Namespace) -> Any:
    from sct.qc.assessment import Limits

    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)}
    return Limits(**{name: value for name, value in values.items() if value is not None})


def _refuse_for_cohort(args: Namespace, root: Path, *options: str) -> None:
    for option in options:
        if getattr(args, option):
            raise InputError(
                f"{root}: --{option.replace('_', '-')} is for one patient, not a folder of them"
            )


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
