"""The SynthRAD challenge's image metrics, and the FQGA paper's. See docs/metrics.md."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sct.errors import InputError
from sct.findings import Code, Finding, Severity, serialize_findings
from sct.imaging.pairing import align_frames
from sct.preprocessing.geometry import (
    axial_axis,
    bounding_box,
    covered,
    mask_on_grid,
    onto_grid,
    same_voxels,
)
from sct.preprocessing.intensity import WINDOW_HU, to_unit
from sct.volume import AIR_HU, Volume

Scores = dict[str, Any]
Range = tuple[float, float]
Read = Callable[[Any], np.ndarray]  # part of an image, so that no copy of the whole is needed

RANGE_2023, RANGE_2025 = (-1024.0, 3000.0), WINDOW_HU
WINDOW, BORDER = 7, 3
LEVEL_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
MS_SSIM_SIDE = 97
MAX_PADDING_HU = -1100.0
BLOCK = 32  # the slices and the rows whose local statistics are held at once
TISSUES_HU = {"air": (-np.inf, -200), "soft": (-200, 200), "bone": (200, np.inf)}


def evaluate(
    sct: Volume, ct: Volume, mask: Volume | None = None, *, multiscale: bool = True
) -> Scores:
    """Scores `sct` on its own grid. A metric that has no value is None, and `notes` says why."""
    original_ct = ct
    ct = align_frames(sct.source, _replace_padding(ct))
    if mask and same_voxels(mask, original_ct) and not same_voxels(mask, sct):
        # A mask on the CT's grid moves with the CT.
        mask = Volume(mask.data, ct.affine @ np.linalg.solve(original_ct.affine, mask.affine))
    findings = [*sct.findings, *ct.findings]
    sct = _replace_padding(sct)
    inside = covered(ct, sct)
    if not inside.all():
        message = f"The CT covers {inside.mean():.0%} of the sCT; the rest does not count."
        findings.append(Finding(Code.PARTIAL_COVERAGE, Severity.INFO, message))
    if mask is None:
        message = "No mask was given, so every voxel counts, air included."
        findings.append(Finding(Code.UNMASKED, Severity.INFO, message))
    else:
        inside &= mask_on_grid(mask, sct)
    if not inside.any():
        raise InputError("the two images do not overlap in patient space")
    # Files store the first axis fastest, and no metric depends on the order of the axes.
    x, y = (np.ascontiguousarray(v.T, np.float32) for v in (sct.data, onto_grid(ct, sct).data))
    inside, axial = np.ascontiguousarray(inside.T), 2 - axial_axis(sct)
    with ThreadPoolExecutor() as pool:
        jobs = {"ssim": pool.submit(ssim, x, y, inside)}
        if multiscale:
            jobs["ms_ssim"] = pool.submit(ms_ssim, x, y, inside)
        paper = pool.submit(paper_scores, np.moveaxis(x, axial, 0), np.moveaxis(y, axial, 0))
        scores, tissues = _voxel_scores(x, y, inside)
    scores |= {name: job.result() for name, job in jobs.items()}
    if scores["psnr"] is None:
        message = "The images are equal, so PSNR is infinite."
        findings.append(Finding(Code.METRIC_UNDEFINED, Severity.INFO, message))
    if None in (scores["ssim"], scores.get("ms_ssim", 0)):
        message = f"The volume or mask is too thin for SSIM's window of {WINDOW} voxels."
        findings.append(Finding(Code.METRIC_UNDEFINED, Severity.INFO, message))
    scores |= {"paper": paper.result(), "tissue_mae": tissues}
    return scores | {"masked": mask is not None, **serialize_findings(findings)}


def _replace_padding(volume: Volume) -> Volume:
    """Set padding such as -3024 to air. It is the minimum, and fills part of the image's border."""
    minimum = volume.data.min()
    if minimum >= MAX_PADDING_HU:
        return volume
    edges = np.moveaxis(volume.data, axial_axis(volume), 0)[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    if not (edges == minimum).any():
        return volume
    return volume.with_data(np.where(volume.data == minimum, np.float32(AIR_HU), volume.data))


def mean_scores(patients: Sequence[Scores], statistic: Callable[[Any], Any] = np.mean) -> Scores:
    """Each metric's mean, or another statistic, over the patients that have it."""
    means: Scores = {}
    for key, first in patients[0].items():
        values = [scores[key] for scores in patients if scores[key] is not None]
        if isinstance(first, dict):
            means[key] = mean_scores(values, statistic)
        elif first is None or isinstance(first, float):
            means[key] = float(statistic(values)) if values else None
    return means


def flatten(scores: Scores) -> dict[str, float | None]:
    """The numbers alone, under keys such as `mae` and `paper.psnr`."""
    flat: dict[str, float | None] = {}
    for key, value in scores.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": number for name, number in value.items()}
        elif value is None or isinstance(value, float):
            flat[key] = value
    return flat


def ssim(x: np.ndarray, y: np.ndarray, inside: np.ndarray) -> float | None:
    return _mean_ssim([_from_zero(v, inside, RANGE_2023) for v in (x, y)], inside, RANGE_2023)


def ms_ssim(x: np.ndarray, y: np.ndarray, inside: np.ndarray) -> float | None:
    """SynthRAD2025's form, which weights each voxel before averaging and keeps luminance."""
    if min(x.shape) < WINDOW:
        return None
    if (spare := np.maximum(MS_SSIM_SIDE - np.array(x.shape), 0)).any():
        pads = [(n // 2, n - n // 2) for n in spare]
        x, y, inside = (np.pad(v, pads, "edge") for v in (x, y, inside))
    images, result = [_from_zero(v, inside, RANGE_2025) for v in (x, y)], 1.0
    for weight in LEVEL_WEIGHTS:
        if (level := _mean_ssim(images, inside, RANGE_2025, weight)) is None:
            return None
        result *= min(level, 1)
        images, inside = [_halved(read, len(inside)) for read in images], inside[::2, ::2, ::2]
    return result


def paper_scores(x: np.ndarray, y: np.ndarray) -> Scores:
    """Unmasked means over the slices of (slice, row, column) arrays in HU, scaled to [-1, 1]."""
    maes, mses, ssims = [], [], []
    for pair in zip(x, y, strict=True):
        a, b = map(to_unit, pair)
        maes.append(np.abs(a - b).mean(dtype=np.float64))
        mses.append(np.square(a - b).mean(dtype=np.float64))
        if min(a.shape) >= WINDOW:
            ssims.append(_mean(_ssim(a, b, 2)))
    mse = np.array(mses)
    return {
        "psnr": _mean(10 * np.log10(4 / mse[mse > 0])),  # a perfect slice has no PSNR
        "ssim": _mean(np.array(ssims)),
        "mae": float(np.mean(maes)),
        "mse": float(mse.mean()),
    }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean(dtype=np.float64)) if values.size else None


def _voxel_scores(x: np.ndarray, y: np.ndarray, inside: np.ndarray) -> tuple[Scores, Scores]:
    """MAE and PSNR, and the MAE of each tissue."""
    totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    ranges = {"psnr": RANGE_2025, "psnr_2023": RANGE_2023}
    for a, b, mask in zip(x, y, inside, strict=True):
        a, b = a[mask], b[mask]
        terms = {"mae": (error := np.abs(a - b))}
        terms |= {name: error[(b >= low) & (b < high)] for name, (low, high) in TISSUES_HU.items()}
        terms |= {name: np.square(a.clip(*ends) - b.clip(*ends)) for name, ends in ranges.items()}
        for name, values in terms.items():
            totals[name] += values.sum(dtype=np.float64), values.size
    means = {name: float(total / n) if n else None for name, (total, n) in totals.items()}
    psnrs = {
        name: float(10 * np.log10(np.ptp(ends) ** 2 / mse)) if (mse := means[name]) else None
        for name, ends in ranges.items()
    }
    return {"mae": means["mae"], **psnrs}, {name: means[name] for name in TISSUES_HU}


def _from_zero(x: np.ndarray, inside: np.ndarray, limits: Range) -> Read:
    return lambda at: np.where(inside[at], x[at].clip(*limits, dtype=np.float32) - limits[0], 0)


def _halved(read: Read, slices: int) -> Read:
    """Means of 2×2×2 voxels, after a zero in front of each axis."""

    def plane(index: int) -> np.ndarray:
        x = np.pad(read(np.s_[max(index - 1, 0) : index + 1]).sum(0), [(1, 0)] * 2)
        x = x[:-1:2] + x[1::2]
        return (x[:, :-1:2] + x[:, 1::2]) / 8

    return np.stack([plane(index) for index in range(0, slices, 2)]).__getitem__


def _mean_ssim(
    images: Sequence[Read], inside: np.ndarray, limits: Range, power: float | None = None
) -> float | None:
    """Over the masked voxels with a whole window, in blocks that stay in the cache."""
    centres, total = inside[(slice(BORDER, -BORDER),) * 3], 0.0
    for first, top in itertools.product(*(range(0, n, BLOCK) for n in centres.shape[:2])):
        if (block := centres[first : first + BLOCK, top : top + BLOCK]).any():
            box = bounding_box(block)
            spans = zip((first, top, 0), box, strict=True)
            reach = tuple(slice(n + span.start, n + span.stop + 2 * BORDER) for n, span in spans)
            a, b = (read(reach) for read in images)
            values = _ssim(a, b, limits[1] - limits[0])[block[box]]
            # Of luminance, contrast and structure, only the last can be negative.
            total += (np.maximum(values, 0) ** power if power else values).sum(dtype=np.float64)
    return float(total / count) if (count := np.count_nonzero(centres)) else None


def _ssim(x: np.ndarray, y: np.ndarray, data_range: float) -> np.ndarray:
    """Of every window that lies wholly inside, with sample variances.

    Written with the images' sum and difference, it needs four local sums instead of five, and
    float32 loses nothing to cancellation where the images agree.
    """
    count, squares, variances = WINDOW**x.ndim, [], []
    for image in (x + y, x - y):
        squares.append(np.square(_window_sums(image) / count))
        variances.append((_window_sums(image * image) - count * squares[-1]) / (count - 1))
    luminance, structure = (
        1 - 2 * of_difference / (of_sum + of_difference + 2 * (share * data_range) ** 2)
        for (of_sum, of_difference), share in ((squares, 0.01), (variances, 0.03))
    )
    return np.asarray(luminance * structure)


def _window_sums(x: np.ndarray) -> np.ndarray:
    """Seven values are four, two and one."""
    for axis in range(x.ndim):
        x = np.swapaxes(x, 0, axis)
        two = x[:-1] + x[1:]
        seven = two[:-5] + two[2:-3]
        seven += two[4:-1]
        seven += x[6:]
        x = np.swapaxes(seven, 0, axis)
    return x
