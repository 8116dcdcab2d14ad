"""Pictures of predicted errors, as PNG bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from sct.reports.figures import BLUE, DISPLAY_HU, GREY, ORANGE, grid, png
from sct.volume import Volume

ERROR_COLOURS = "viridis"
VOXEL_ERROR_HU = 500.0


def overlay(
    title: str,
    sct: Volume,
    slices: Sequence[Any],
    places: np.ndarray,
    limit_hu: float,
    error: np.ndarray | None,
) -> bytes:
    """The paper's Figure 3. `sct` and `error` are axial, and `slices` lie at `places` in them."""
    figure, axes = grid(1, 3 + (error is not None), 3.4, 4.2)
    scale, (low, high) = Normalize(0, 1.25 * limit_hu), DISPLAY_HU
    mae, least, most = (
        np.array([getattr(s, f"{k}_hu") for s in slices]) for k in ("mae", "low", "high")
    )
    by_slice = np.full((len(sct.data), 1), np.nan)
    by_slice[places, 0] = mae
    for ax, axis, name in zip(
        axes[0], (2, 1), ("Sagittal, front on the left", "Coronal, R on the left"), strict=False
    ):
        plane = sct.data.take(sct.data.shape[axis] // 2, axis)
        placing = {"aspect": sct.spacing_mm[0] / sct.spacing_mm[3 - axis], "origin": "lower"}
        ax.imshow(plane, "gray", vmin=low, vmax=high, **placing)
        ax.imshow(
            np.broadcast_to(by_slice, plane.shape),
            ERROR_COLOURS,
            norm=scale,
            alpha=0.5,
            interpolation="nearest",
            **placing,
        )
        ax.set(title=name, xticks=[], yticks=[])
    label = "predicted MAE (HU)"
    figure.colorbar(ScalarMappable(scale, ERROR_COLOURS), ax=axes[0, 1], label=label, extend="max")
    ax, indices = axes[0, 2], np.array([s.index for s in slices])
    flagged = np.array([s.flagged for s in slices])
    ax.fill_betweenx(indices, least, most, color=BLUE, alpha=0.2, lw=0, label="90% interval")
    ax.plot(mae, indices, color=BLUE)
    ax.plot(mae[flagged], indices[flagged], "x", color=ORANGE, label="flagged")
    ax.axvline(limit_hu, color=GREY, ls="--", label="limit")
    ax.set(xlabel=label, ylabel="slice", xlim=(0, None))
    ax.yaxis.set_inverted(indices[0] > indices[-1])  # the head is at the top, as in the images
    ax.legend(frameon=False, loc="best")
    if error is not None:
        worst, ax = np.argmax(mae + flagged * mae.max()), axes[0, 3]
        plane = error[places[worst]]
        ax.imshow(sct.data[places[worst]], "gray", vmin=low, vmax=high)
        shown = ax.imshow(
            plane, "plasma", vmin=0, vmax=VOXEL_ERROR_HU, alpha=np.clip(plane / 200, 0, 0.9)
        )
        ax.set(
            title=f"Slice {indices[worst]}, R on the left",
            xticks=[],
            yticks=[],
            aspect=sct.spacing_mm[1] / sct.spacing_mm[2],
        )
        figure.colorbar(
            ScalarMappable(shown.norm, shown.cmap),
            ax=ax,
            label="predicted voxel error (HU)",
            extend="max",
        )
    figure.suptitle(title, parse_math=False)
    return png(figure)


def deviations(by_name: Mapping[str, np.ndarray]) -> bytes:
    """The paper's Figures 5 and 6: PD and APD, with whiskers at the 5th and 95th percentiles."""
    figure, axes = grid(1, 2, 5, 1 + 0.35 * len(by_name))
    for ax, name in zip(axes.flat, ("PD", "APD"), strict=True):
        values = [pd if name == "PD" else abs(pd) for pd in by_name.values()]
        ax.boxplot(
            values,
            orientation="horizontal",
            whis=(5, 95),
            showfliers=False,
            medianprops={"color": ORANGE},
        )
        ax.axvline(0, color=GREY, lw=0.8)
        ax.set(xlabel=f"{name} (HU)", yticklabels=list(by_name) if name == "PD" else [])
        ax.invert_yaxis()
    return png(figure)


def agreement(true_hu: np.ndarray, predicted_hu: np.ndarray) -> bytes:
    figure, axes = grid(1, 1, 4, 4.2)
    ax, top = axes[0, 0], 1.05 * max(true_hu.max(), predicted_hu.max(), 1)
    ax.plot(true_hu, predicted_hu, ".", color=BLUE, ms=3, alpha=0.5)
    ax.plot([0, top], [0, top], color=GREY, lw=0.8)
    ax.set(xlabel="true MAE (HU)", ylabel="predicted MAE (HU)", xlim=(0, top), ylim=(0, top))
    return png(figure)
