"""Trains the FQGA paper's models on one split, and writes its tables and pictures.

python experiments/reproduce_fqga.py --config.data.root=DIR [ROW ...]

Running it again resumes. Any --config.KEY=VALUE applies to every row.
"""

import sys
from argparse import Namespace, RawTextHelpFormatter
from pathlib import Path

from sct.cli.shell import Parser, run


def reproduce(args: Namespace) -> None:
    from sct.workflows.compare import ALL_ROWS, compare

    print(compare(args.rows or ALL_ROWS, args.overrides, args.workdir))


if __name__ == "__main__":
    parser = Parser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument(
        "rows",
        nargs="*",
        help="a config, with +paired or +cyclegan for that objective (default: all)",
    )
    parser.add_argument("--workdir", type=Path, default=Path("runs/fqga_paper"))
    parser.set_defaults(overrides={})
    sys.exit(run(parser, reproduce))
