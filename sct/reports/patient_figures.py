"""The plots of one patient's report, as PNG bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sct.reports.figures import BLUE, DISPLAY_HU, GREY, ORANGE, grid, png
from sct.volume import Volume


def sagittal(sct: Volume, indices: np.ndarray, slices: Sequence[Any], limit_hu: float) -> bytes:
    """An axial volume's middle plane beside its predicted MAE. `indices` names its slices."""
    figure, axes = grid(1, 2, 5, 3.8)
    (picture, plot), (low, high) = axes[0], DISPLAY_HU
    half = 0.5 if indices[0] <= indices[-1] else -0.5
    plane, ends = sct.data[..., sct.data.shape[2] // 2], (indices[0] - half, indices[-1] + half)
    extent = 0, plane.shape[1] * sct.spacing_mm[1], *ends
    picture.imshow(plane, "gray", vmin=low, vmax=high, origin="lower", extent=extent, aspect="auto")
    height_mm = len(indices) * sct.spacing_mm[0]
    picture.set(xlabel="mm, from front to back", ylabel="slice", facecolor="black")
    # Widening the view, not the plot, keeps the proportions and the two plots' rows level.
    picture.set_xlim(extent[1] / 2 + np.array([-0.5, 0.5]) * max(extent[1], 1.5 * height_mm))
    mae, least, most, at, flagged = (
        np.array([getattr(s, key) for s in slices])
        for key in ("mae_hu", "low_hu", "high_hu", "index", "flagged")
    )
    plot.sharey(picture)
    plot.fill_betweenx(at, least, most, color=BLUE, alpha=0.2, lw=0, label="90% interval")
    plot.plot(mae, at, color=BLUE, label="predicted")
    plot.plot(mae[flagged], at[flagged], "x", color=ORANGE, label="flagged")
    plot.axvline(limit_hu, color=GREY, ls="--", label="limit")
    plot.set(xlabel="MAE (HU)", xlim=(0, None), ylim=ends)
    plot.locator_params(axis="y", integer=True)
    figure.legend(loc="outside right center", frameon=False)
    return png(figure)


def thickness(angles: Sequence[Any]) -> bytes:
    degrees, total, difference, bound, complete = (
        np.array([getattr(angle, key) for angle in angles], float)
        for key in ("degrees", "thickness_mm", "difference_mm", "bound_mm", "complete")
    )
    compared, bounded = np.isfinite(difference).any(), np.isfinite(bound).any()
    figure, axes = grid(1, 2 if compared or bounded else 1, 5.5, 3.2)
    axes[0, 0].plot(degrees, total, color=BLUE)
    axes[0, 0].set(ylabel="water-equivalent thickness (mm)")
    if bounded:
        axes[0, 1].fill_between(
            degrees, -bound, bound, color=BLUE, alpha=0.2, label="predicted bound"
        )
    if compared:
        axes[0, 1].plot(degrees, difference, color=ORANGE, label="sCT less planning CT")
    if compared or bounded:
        axes[0, 1].axhline(0, color=GREY, lw=0.8)
        axes[0, 1].set(ylabel="difference (mm)")
    for ax in axes.flat:
        ax.set(xlabel="gantry angle (degrees)", xticks=range(0, 361, 90), xlim=(0, 360))
        if not complete.all():
            shade = {"hatch": "//", "fc": "none", "ec": GREY, "lw": 0, "step": "mid"}
            ax.fill_between(
                degrees,
                1 - complete,
                transform=ax.get_xaxis_transform(),
                label="body cut off",
                **shade,
            )
        if ax.get_legend_handles_labels()[0]:
            ax.legend(framealpha=0.9)
    return png(figure)
