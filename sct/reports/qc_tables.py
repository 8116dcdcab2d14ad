"""An estimator's scores as tables. Each takes summaries by name."""

from collections.abc import Mapping
from typing import Any

from sct.reports.tables import Table

Summaries = Mapping[str, Mapping[str, Any]]


def medians(summaries: Summaries) -> Table:
    """The median APD in HU, with the saturated one in brackets."""
    rows = [
        [
            name,
            *(
                f"{x['apd'][2]:.1f} ({s['saturated'][k]['apd'][2]:.1f})"
                for k, x in s["unsaturated"].items()
            ),
        ]
        for name, s in summaries.items()
    ]
    return [
        ["Median APD in HU (saturated)", "Estimator", "Training median", "Slice position"],
        *rows,
    ]


def percentiles(summaries: Summaries) -> Table:
    rows = [
        [
            ", ".join(filter(None, [name, predictor, scale, kind.upper()])),
            *(f"{x:.1f}" for x in values),
        ]
        for name, summary in summaries.items()
        for scale in ("unsaturated", "saturated")
        for predictor, scores in summary[scale].items()
        for kind, values in scores.items()
    ]
    return [["Percentile (HU)", "5", "25", "50", "75", "95"], *rows]


def flags(summaries: Summaries) -> Table:
    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%} of {whole}" if whole else "n/a"

    def cells(summary: Mapping[str, Any]) -> dict[str, str]:
        planted, verdicts = summary["planted"], summary["verdicts"]
        return {
            "Slices inside their 90% interval": f"{summary['coverage']:.1%}",
            "Median width of the interval (HU)": f"{summary['interval_width_hu']:.0f}",
            "Better-than-median slices with no flag": share(*summary["sound_unflagged"]),
            "Patients: pass / review / fail": " / ".join(
                str(verdicts.get(v, 0)) for v in ("pass", "review", "fail")
            ),
            "Planted failures flagged": share(*map(sum, zip(*planted.values(), strict=True))),
            **{f"… {kind}": share(*counts) for kind, counts in planted.items()},
        }

    columns = list(map(cells, summaries.values()))
    return [["", *summaries], *([row, *(column[row] for column in columns)] for row in columns[0])]
