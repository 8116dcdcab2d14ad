"""Thickness errors on a run's test patients, and how often an estimator's bound holds.

python experiments/thickness.py RUN QC_MODEL

The estimator must not have learned from those patients.
"""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np

import sct
from sct.cli.shell import Parser, run
from sct.hu_table import GENERIC
from sct.reports.tables import markdown
from sct.runs import Run
from sct.thickness import ANGLES, Beams, points_in
from sct.translation.scoring import HeldOut
from sct.workflows.watch import open_plan


def measure(args: Namespace) -> None:
    model, estimator = sct.load_model(args.run), sct.load_estimator(args.qc_model)
    errors, bounds = {"CBCT": [], "sCT": []}, []
    for patient in map(HeldOut.read, open_plan(Run(args.run.absolute())).test):
        made, inside = patient.translate(model), patient.mask.data > 0.5
        beams = Beams(points_in(made.with_data(inside & (patient.ct.data > -300))), ANGLES)

        def thickness(image: sct.Volume, beams: Beams = beams, inside: np.ndarray = inside):
            ratios = GENERIC.ratio(image.data) * inside
            return beams.integrate(image.with_data(ratios))

        for name, image in (("CBCT", patient.source), ("sCT", made)):
            errors[name].append(abs(thickness(image) - thickness(patient.ct)))
        predicted = sct.assess(estimator, made, patient.mask).high_error_volume()
        bounds.append(beams.bounds_mm(made, predicted, GENERIC))
    table = [["Error (mm)", "Mean", "95th percentile", "Largest"]]
    for name, values in (errors | {"Predicted bound": bounds}).items():
        figures = np.mean(values), np.percentile(values, 95), np.max(values)
        table.append([name, *(f"{mm:.2f}" for mm in figures)])
    held = np.less_equal(errors["sCT"], bounds)
    print(markdown(table))
    print(f"The bound held on {held.mean():.1%} of {held.size} rays,", end=" ")
    print(f"and on {held.mean((1, 2)).min():.1%} in the worst patient.")


if __name__ == "__main__":
    parser = Parser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("qc_model", type=Path)
    sys.exit(run(parser, measure))
