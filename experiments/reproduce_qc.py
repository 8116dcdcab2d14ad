"""Cross-validates the quality-control estimators, and writes the paper's tables and plots.

python experiments/reproduce_qc.py --cbct=DIR --mr=DIR [PIPELINE ...]

Running it again resumes. Any --config.KEY=VALUE applies to every pipeline, and
--config.cascade.KEY=VALUE or --config.map.KEY=VALUE to those of one estimator.
"""

import sys
from argparse import Namespace, RawTextHelpFormatter
from pathlib import Path

from sct.cli.shell import Parser, run


def reproduce(args: Namespace) -> None:
    from sct.workflows.qc_compare import cross_validate

    if args.folds < 2:
        parser.error("--folds starts at 2")
    roots = {kind: root for kind in ("cbct", "mr") if (root := getattr(args, kind))}
    print(cross_validate(roots, args.pipelines, args.folds, args.overrides, args.workdir))


if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument(
        "pipelines", nargs="*", help="such as cascade_mixed or map_mr (default: all)"
    )
    parser.add_argument("--cbct", type=Path, help="sCTs from CBCT: a data set or a translation run")
    parser.add_argument("--mr", type=Path, help="sCTs from MR")
    parser.add_argument("--folds", type=int, default=7, help="the default tests on about 15%% each")
    parser.add_argument("--workdir", type=Path, default=Path("runs/qc_paper"))
    parser.set_defaults(overrides={})
    sys.exit(run(parser, reproduce))
