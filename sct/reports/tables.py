"""Scores as text, for terminals, pages and spreadsheets."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sct.metrics import Scores, flatten

# The heading and the decimals of each metric.
METRICS = {
    "mae": ("MAE (HU)", 1),
    "psnr": ("PSNR (dB)", 2),
    "psnr_2023": ("PSNR 2023 (dB)", 2),
    "ssim": ("SSIM", 4),
    "ms_ssim": ("MS-SSIM", 4),
    "tissue_mae.air": ("Air MAE (HU)", 1),
    "tissue_mae.soft": ("Soft MAE (HU)", 1),
    "tissue_mae.bone": ("Bone MAE (HU)", 1),
    "paper.psnr": ("Paper PSNR", 2),
    "paper.ssim": ("Paper SSIM", 3),
    "paper.mae": ("Paper MAE", 4),
    "paper.mse": ("Paper MSE", 5),
}
PAPER = ("paper.psnr", "paper.ssim", "paper.mae", "paper.mse")
Table = list[list[str]]  # the first row holds the headings


def cell(scores: Scores, metric: str) -> str:
    value = flatten(scores).get(metric)
    return "n/a" if value is None else f"{value:.{METRICS[metric][1]}f}"


def by_row(label: str, rows: Mapping[Any, Scores], metrics: Iterable[str]) -> Table:
    metrics = list(metrics)
    body = [[str(name), *(cell(scores, m) for m in metrics)] for name, scores in rows.items()]
    return [[label, *(METRICS[m][0] for m in metrics)], *body]


def by_column(columns: Mapping[str, Scores]) -> Table:
    return [list(row) for row in zip(*by_row("Metric", columns, METRICS), strict=True)]


def markdown(table: Table, numeric: bool = True) -> str:
    """Aligned, so that it also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    right = [numeric and index > 0 for index in range(len(widths))]
    rule = ["-" * (width - r) + ":" * r for width, r in zip(widths, right, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = (
            c.rjust(w) if r else c.ljust(w) for c, w, r in zip(row, widths, right, strict=True)
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [table[0], rule, *table[1:]]))


def to_csv(label: str, rows: Mapping[Any, Scores]) -> str:
    return records_to_csv(
        [{label: name, **{m: flatten(s).get(m) for m in METRICS}} for name, s in rows.items()]
    )


def records_to_csv(records: Sequence[Mapping[str, Any]]) -> str:
    def as_text(value: Any) -> Any:
        # A spreadsheet would run a name that starts like a formula.
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    buffer = io.StringIO()
    rows = [records[0].keys(), *(map(as_text, record.values()) for record in records)]
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def tabulate_thickness(angles: Sequence[Mapping[str, Any]]) -> Table:
    """Return the JSON records of water-equivalent thickness, without the columns that are empty."""
    headings = {"thickness_mm": "WET (mm)", "difference_mm": "Difference", "bound_mm": "Bound"}
    keys = [key for key in headings if any(angle[key] is not None for angle in angles)]
    rows = (
        [
            str(angle["degrees"]),
            *("" if angle[key] is None else f"{angle[key]:.1f}" for key in keys),
            "yes" if angle["complete"] else "no",
        ]
        for angle in angles
    )
    return [["Gantry angle", *(headings[key] for key in keys), "Complete"], *rows]
