"""Plots and pictures, as PNG bytes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from sct.data.density import GRID_HU
from sct.volume import Volume

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#999999"
COLOURS = {"CBCT": GREY, "sCT": ORANGE, "CT": BLUE}
DISPLAY_HU, DIFFERENCE_HU = (-600, 900), 400
SQUARE_MM = 30
LOSSES = {
    "generator_ct_to_cbct": "Generator, CT to CBCT",
    "generator_cbct_to_ct": "Generator, CBCT to CT",
    "discriminator_ct": "Discriminator, CT",
    "discriminator_cbct": "Discriminator, CBCT",
    "cycle": "Cycle",
    "generator": "Both generators, which sets the plateau",
}
TISSUE_RANGES_HU = {"Air": (-1100, -200), "Soft tissue": (-200, 200), "Bone": (200, 2000)}


def loss_curves(stages: Sequence[Mapping[str, Sequence[float]]], plateau: int) -> bytes:
    """`stages` holds each checkpoint's losses by step."""
    figure, axes = grid(2, 3, 4, 2.7)
    ends = np.cumsum([len(stage["generator"]) for stage in stages])
    for ax, (name, title) in zip(axes.flat, LOSSES.items(), strict=True):
        if name not in stages[0]:
            ax.remove()
            continue
        values = np.concatenate([stage[name] for stage in stages])
        ax.vlines(ends, 0, 1, "0.9", lw=0.6, transform=ax.get_xaxis_transform(), label="checkpoint")
        ax.plot(values, color=BLUE, lw=0.4, alpha=0.35)
        ax.plot(ndimage.uniform_filter1d(values, max(1, len(values) // 50)), color=BLUE)
        ax.axvline(ends[plateau - 1], color=ORANGE, ls="--", label="plateau")
        ax.set(title=title, xlabel="step", yscale="log")
    axes[0, 0].legend(frameon=False)
    return png(figure)


def curves(series: Mapping[str, Mapping[int, float | None]], marked: Sequence[int]) -> bytes:
    """One panel per series against the checkpoint, with the `marked` ones ringed."""
    figure, axes = grid(1, len(series), 3 if len(series) > 1 else 9, 2.6)
    for ax, (title, values) in zip(axes.flat, series.items(), strict=True):
        ax.plot(list(values), np.array(list(values.values()), float), ".-", color=BLUE)
        ax.plot(
            marked, np.array([values[n] for n in marked], float), "o", c=ORANGE, mfc="none", ms=9
        )
        ax.set(title=title, xlabel="checkpoint")
        ax.locator_params(axis="x", integer=True)
    return png(figure)


def densities(by_image: Mapping[str, np.ndarray], title: str = "") -> bytes:
    """The KDEs of CBCT, sCT and CT, with a panel for each tissue."""
    figure, axes = grid(1, 3, 4, 2.8)
    for ax, (tissue, (low, high)) in zip(axes.flat, TISSUE_RANGES_HU.items(), strict=True):
        shown = (low <= GRID_HU) & (high >= GRID_HU)
        for name, values in by_image.items():
            ax.plot(GRID_HU[shown], 1000 * values[shown], color=COLOURS[name], label=name)
        ax.set(title=tissue, xlabel="HU")
    axes[0, 0].set_ylabel("density per 1000 HU")
    axes[0, 0].legend(frameon=False)
    figure.suptitle(title, parse_math=False)
    return png(figure)


def pictures(rows: Sequence[tuple[str, Mapping[str, np.ndarray]]]) -> bytes:
    """Axial slices in HU by row label and title. A title with " - " in it is a difference."""
    figure, axes = grid(len(rows), max(len(images) for _, images in rows), 2.1, 2.4)
    scales = {}
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[], frame_on=False)
    for row, (label, images) in zip(axes, rows, strict=True):
        row[0].set_ylabel(label, parse_math=False)
        for ax, (title, hu) in zip(row, images.items(), strict=False):
            difference = " - " in title
            low, high = (-DIFFERENCE_HU, DIFFERENCE_HU) if difference else DISPLAY_HU
            colours = "RdBu_r" if difference else "gray"
            scales[difference] = ax.imshow(hu, colours, vmin=low, vmax=high, interpolation="none")
            ax.set_title(title, fontsize=9, parse_math=False)
    for difference, image in reversed(scales.items()):
        label = "difference in HU" if difference else "HU"
        figure.colorbar(image, ax=axes, label=label, shrink=0.8, pad=0.01, aspect=12 * len(rows))
    return png(figure)


def checkerboard(a: Volume, b: Volume) -> bytes:
    """Three planes through two axial volumes on one grid, in alternating squares."""
    figure, axes = grid(1, 3, 4.5, 4.5)
    for axis, title in enumerate(("Axial", "Coronal", "Sagittal")):
        planes = [v.data.take(v.data.shape[axis] // 2, axis) for v in (a, b)]
        high_mm, wide_mm = np.delete(a.spacing_mm, axis)
        rows, columns = np.indices(planes[0].shape)
        squares = (rows * high_mm // SQUARE_MM + columns * wide_mm // SQUARE_MM) % 2
        ax, (low, high) = axes[0, axis], DISPLAY_HU
        placing = {"aspect": high_mm / wide_mm, "origin": "lower" if axis else "upper"}
        ax.imshow(np.where(squares, *planes), "gray", vmin=low, vmax=high, **placing)
        ax.set(title=title, xticks=[], yticks=[])
    figure.suptitle("CBCT and registered CT: edges should run on from square to square")
    return png(figure)


def grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((columns * width + 1, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()
