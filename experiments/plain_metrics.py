"""`sct evaluate`'s metrics in scikit-image and SciPy, for the benchmark: SCT CT MASK"""

import json
import sys

import nibabel as nib
import numpy as np
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

INNER = (slice(3, -3),) * 3


def masked(x: np.ndarray, mask: np.ndarray, top: int) -> np.ndarray:
    return np.where(mask, np.clip(x, -1024, top) + 1024, 0)


def ssim_map(x: np.ndarray, y: np.ndarray, mask: np.ndarray, data_range: int) -> np.ndarray:
    return structural_similarity(x, y, data_range=data_range, full=True)[1][INNER][mask[INNER]]


def ms_ssim(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> float:
    pads = [(n // 2, n - n // 2) for n in np.maximum(97 - np.array(x.shape), 0)]
    x, y = (np.pad(masked(v, mask, 3071), pads, "edge") for v in (x, y))
    mask, result = np.pad(mask, pads, "edge"), 1.0
    for weight in (0.0448, 0.2856, 0.3001, 0.2363, 0.1333):
        result *= (np.maximum(ssim_map(x, y, mask, 4095), 0) ** weight).mean()
        x, y = (ndimage.uniform_filter(v, 2, mode="constant")[::2, ::2, ::2] for v in (x, y))
        mask = mask[::2, ::2, ::2]
    return result


def evaluate(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    def psnr(top: int) -> float:
        pair = (np.clip(v[mask], -1024, top) for v in (y, x))
        return peak_signal_noise_ratio(*pair, data_range=top + 1024)

    a, b = ((np.clip(v.T, -1024, 3071) + 1024) / 4095 * 2 - 1 for v in (x, y))
    scores = {
        "mae": np.abs(x - y)[mask].mean(),
        "psnr": psnr(3071),
        "psnr_2023": psnr(3000),
        "ssim": ssim_map(masked(x, mask, 3000), masked(y, mask, 3000), mask, 4024).mean(),
        "ms_ssim": ms_ssim(x, y, mask),
        "paper.mae": np.abs(a - b).mean(),
        "paper.mse": np.square(a - b).mean(),
    }
    for name, metric in {"psnr": peak_signal_noise_ratio, "ssim": structural_similarity}.items():
        scores[f"paper.{name}"] = np.mean(
            [metric(*p, data_range=2) for p in zip(a, b, strict=True)]
        )
    return {name: float(value) for name, value in scores.items()}


if __name__ == "__main__":
    sct, ct, mask = (nib.load(path).get_fdata(dtype=np.float32) for path in sys.argv[1:])
    print(json.dumps(evaluate(sct, ct, mask > 0)))
