"""Rigid registration of a CT to a CBCT on bone and fat, and demons registration, on SimpleITK."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, signal

from sct.errors import InputError
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.imaging.scan import Body
from sct.preprocessing.geometry import covered, move_volume, onto_grid, respace
from sct.preprocessing.itk_images import to_image
from sct.volume import AIR_HU, LPS_TO_RAS, Volume, transform_points

LEVELS_MM = (5.0, 3.0, 2.0)
DEFORM_MM = 3.0
# Bone, and fat against muscle, keep their position between scans. Gas does not, so it is clipped.
TISSUE_HU = (-400.0, 700.0)
SHADING_MM = 12.0
SKIN_MM = 10.0
# A shorter scan cannot show a tilt, and would slide off the CT in search of one.
MIN_TILT_LENGTH_MM = 40.0
MAX_SAMPLES = 150_000
MIN_COVERAGE = 0.5
MAX_DEGREES = 20.0
# The correlation of a true match drops when the CT is shifted this far, and a chance one does not.
PROBE_MM = 10.0
MIN_CORRELATION = 0.2
MIN_CORRELATION_DROP = 0.25
# A CT is mirrored if its mirror image correlates better by this margin.
MIRROR_MARGIN = 0.04


class RegistrationError(InputError):
    """The two scans' anatomy could not be matched."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the registration failed: {cause}")


@dataclass(frozen=True)
class BoneMatch:
    matrix: np.ndarray  # from the CBCT's RAS mm to the CT's
    correlation: float


@dataclass(frozen=True)
class Features:
    """Both scans' local contrast at one resolution."""

    fixed: Volume
    fixed_mask: np.ndarray
    moving: Volume
    spacing_mm: float


class BoneMatcher:
    """Holds the feature pyramid of a CBCT and a CT, which every match and score shares."""

    def __init__(self, cbct: Body, ct: Body) -> None:
        self._levels = [
            Features(*_compute_fixed(cbct, mm), _compute_moving(ct, mm), mm) for mm in LEVELS_MM
        ]
        self._can_tilt = cbct.filled.sum() * cbct.image.spacing_mm[0] >= MIN_TILT_LENGTH_MM

    def match(self, initial: np.ndarray | None = None) -> BoneMatch:
        """Search all translations, or start from `initial`, then refine all six parameters.

        Raises:
            RegistrationError: If the result is no better than a chance match.
            InputError: If the CT is mirrored left to right.
        """
        coarse, medium, fine = self._levels
        start = _search_translations(coarse) if initial is None else initial
        matrix = self._refine(medium, self._refine(coarse, start))
        self._validate_handedness(matrix)
        matrix = self._refine(fine, matrix)
        if (degrees := compute_angle_degrees(np.linalg.solve(start, matrix))) > MAX_DEGREES:
            raise RegistrationError(f"it turned the CT by {degrees:.0f} degrees")
        if (
            coverage := _compute_coverage(fine, matrix).sum() / fine.fixed_mask.sum()
        ) < MIN_COVERAGE:
            raise RegistrationError(f"the CT covers only {coverage:.0%} of the body")
        shifts_mm = PROBE_MM * np.vstack([np.zeros(3), np.eye(3)[:2], -np.eye(3)[:2]])
        correlation, *shifted = _compute_correlations(fine, matrix, shifts_mm)
        if correlation < MIN_CORRELATION or max(shifted) > (1 - MIN_CORRELATION_DROP) * correlation:
            raise RegistrationError(
                f"the scans' features correlate at {correlation:.2f}, and at {max(shifted):.2f} "
                f"with the CT {PROBE_MM:.0f} mm off; are they of one patient and region?"
            )
        return BoneMatch(matrix, correlation)

    def compute_correlation(self, matrix: np.ndarray) -> float:
        return _compute_correlations(self._levels[-1], matrix, np.zeros((1, 3)))[0]

    def _validate_handedness(self, matrix: np.ndarray) -> None:
        coarse, medium, _ = self._levels
        flip = np.diag([-1.0, 1.0, 1.0, 1.0])
        start = flip @ _search_translations(
            replace(coarse, moving=move_volume(coarse.moving, flip))
        )
        try:
            mirrored = self._refine(medium, self._refine(coarse, start))
        except RegistrationError:
            return
        direct, reflected = (
            _compute_correlations(medium, each, np.zeros((1, 3)))[0] for each in (matrix, mirrored)
        )
        coverage = _compute_coverage(medium, mirrored).sum() / medium.fixed_mask.sum()
        if (
            coverage >= MIN_COVERAGE
            and reflected > max(direct, 2 * MIN_CORRELATION) + MIRROR_MARGIN
        ):
            raise InputError(
                f"one scan is mirrored left to right: their features correlate at {direct:.2f}, "
                f"and at {reflected:.2f} with the CT mirrored; check both headers' orientation"
            )

    def _refine(self, features: Features, matrix: np.ndarray) -> np.ndarray:
        fixed, mask = features.fixed, features.fixed_mask
        center = transform_points(LPS_TO_RAS, get_center_mm(fixed))
        transform = sitk.Euler3DTransform(center.tolist())
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsCorrelation()
        method.SetMetricFixedMask(to_image(fixed.with_data(mask)))
        if mask.sum() > MAX_SAMPLES:
            method.SetMetricSamplingStrategy(method.RANDOM)
            method.SetMetricSamplingPercentage(MAX_SAMPLES / mask.sum(), seed=1)
        method.SetMetricUseFixedImageGradientFilter(False)
        method.SetMetricUseMovingImageGradientFilter(False)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            features.spacing_mm / 2, 0.02, 100, 0.6, 1e-9
        )
        lever_mm = np.linalg.norm(fixed.spacing_mm * fixed.data.shape) / 6
        method.SetOptimizerScales([lever_mm**2] * 3 + [1.0] * 3)
        method.SetOptimizerWeights([float(self._can_tilt)] * 2 + [1.0] * 4)
        method.SetInitialTransform(transform, inPlace=True)
        sitk.ProcessObject.SetGlobalWarningDisplay(False)
        try:
            method.Execute(to_image(fixed), to_image(move_volume(features.moving, matrix)))
        except RuntimeError as error:
            raise RegistrationError(str(error).splitlines()[-1]) from error
        step = np.eye(4)
        step[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
        step[:3, 3] = transform.TransformPoint((0.0, 0.0, 0.0))
        return matrix @ LPS_TO_RAS @ step @ LPS_TO_RAS


def get_center_mm(volume: Volume) -> np.ndarray:
    return transform_points(volume.affine, (np.array(volume.data.shape) - 1) / 2)


def compute_angle_degrees(matrix: np.ndarray) -> float:
    """Return the angle of a rigid 4×4 matrix about its own axis of rotation."""
    return float(np.degrees(np.arccos(np.clip((np.trace(matrix[:3, :3]) - 1) / 2, -1, 1))))


def compute_deformation(cbct: Body, ct: Volume) -> sitk.Transform:
    """Run diffeomorphic demons on a rigidly aligned `ct`, after matching the CBCT's shading."""
    fixed = _downsample_volume(cbct.image, DEFORM_MM)
    if min(fixed.data.shape) < 4:
        raise InputError("deformable registration needs at least 12 mm of slices")
    moving = onto_grid(_downsample_volume(ct, DEFORM_MM), fixed)
    inside = _downsample_volume(cbct.image.with_data(cbct.mask), DEFORM_MM).data > 0.5
    inside &= covered(ct, fixed)
    # Scatter scales attenuation, which is 0 for air, rather than shifting it.
    fixed_level, moving_level = (
        _smooth_within(v.with_data(v.data - AIR_HU), inside, 2 * SHADING_MM)
        for v in (fixed, moving)
    )
    gain = np.clip(moving_level / np.maximum(fixed_level, 1), 0.3, 3)
    matched = (fixed.data - AIR_HU) * gain + AIR_HU
    # If the body is truncated, fill the fixed image outside its mask from the CT, so that the
    # demons force is zero there.
    background = moving.data if cbct.fov.is_truncated else AIR_HU
    target = fixed.with_data(np.where(inside, matched, background).astype(np.float32))
    demons = sitk.DiffeomorphicDemonsRegistrationFilter()
    demons.SetNumberOfIterations(60)
    demons.SetStandardDeviations(1.5)
    return sitk.DisplacementFieldTransform(demons.Execute(to_image(target), to_image(moving)))


def _downsample_volume(volume: Volume, spacing_mm: float) -> Volume:
    return respace(volume, np.maximum(volume.spacing_mm, spacing_mm))


def _compute_fixed(body: Body, spacing_mm: float) -> tuple[Volume, np.ndarray]:
    """Return the CBCT's features and their mask, which excludes the rim of the field of view."""
    image = _downsample_volume(body.image, spacing_mm)
    inside = _downsample_volume(body.image.with_data(body.mask), spacing_mm).data > 0.5
    inner = ndimage.binary_erosion(inside, np.ones((1, 3, 3)))
    # Scatter shifts a CBCT's soft tissue, so the clipping range follows it.
    level = estimate_soft_tissue_hu(image.data[inside])
    features = _compute_contrast(image.with_data(image.data - level), inside)
    return features, inner if inner.any() else inside


def _compute_moving(body: Body, spacing_mm: float) -> Volume:
    image = _downsample_volume(body.image, spacing_mm)
    inside = _downsample_volume(body.image.with_data(body.mask), spacing_mm).data > 0.5
    features = _compute_contrast(image, inside)
    # Zeros around the crop keep every sample valid while the optimiser moves it.
    margin = np.array([0, *np.ceil(4 * PROBE_MM / image.spacing_mm[1:])], int)
    affine = features.affine.copy()
    affine[:3, 3] = transform_points(affine, -margin)
    return Volume(np.pad(features.data, [(n, n) for n in margin]), affine)


def _compute_contrast(image: Volume, inside: np.ndarray) -> Volume:
    """Return the local contrast, which two scans share although their shading differs."""
    hu = np.clip(image.data, *TISSUE_HU)
    detail = hu - _smooth_within(image.with_data(hu), inside, SHADING_MM)
    return image.with_data(np.where(inside, np.tanh(detail / 150), 0).astype(np.float32))


def _smooth_within(image: Volume, inside: np.ndarray, sigma_mm: float) -> np.ndarray:
    sigma = sigma_mm / image.spacing_mm
    weight = ndimage.gaussian_filter(inside.astype(np.float32), sigma)
    return ndimage.gaussian_filter(image.data * inside, sigma) / np.maximum(weight, 1e-6)


def _search_translations(features: Features) -> np.ndarray:
    """Return the best of all translations, since the two scans' origins may be anywhere."""
    fixed, mask = features.fixed, features.fixed_mask
    corners = np.array(list(itertools.product(*[(0, n - 1) for n in features.moving.data.shape])))
    extent = fixed.to_indices(transform_points(features.moving.affine, corners))
    first = np.floor(extent.min(0))
    affine = fixed.affine.copy()
    affine[:3, 3] = transform_points(affine, first)
    grid = Volume(np.zeros((np.ceil(extent.max(0)) - first + 1).astype(int), bool), affine)
    moving = onto_grid(features.moving, grid, fill=0).data
    energy = signal.correlate(moving**2, mask.astype(np.float32), method="fft")
    score = signal.correlate(moving, fixed.data * mask, method="fft")
    score /= np.sqrt(np.maximum(energy, 0.1 * energy.max() + 1e-6))
    lag = np.array(np.unravel_index(score.argmax(), score.shape)) - mask.shape + 1 + first
    matrix = np.eye(4)
    matrix[:3, 3] = fixed.affine[:3, :3] @ lag
    return matrix


def _compute_coverage(features: Features, matrix: np.ndarray) -> np.ndarray:
    return features.fixed_mask & covered(move_volume(features.moving, matrix), features.fixed)


def _compute_correlations(
    features: Features, matrix: np.ndarray, shifts_mm: np.ndarray
) -> list[float]:
    """Return the correlation below the skin, with the CT moved by `matrix` and by each shift."""
    fixed = features.fixed
    # Any two bodies of one size correlate along the skin.
    padded = np.pad(features.fixed_mask, [(0, 0), (1, 1), (1, 1)])
    depth_mm = ndimage.distance_transform_edt(padded, fixed.spacing_mm)[:, 1:-1, 1:-1]
    mask = _compute_coverage(features, matrix) & (depth_mm > min(SKIN_MM, depth_mm.max() / 2))

    def correlate(shift_mm: np.ndarray) -> float:
        affine = np.linalg.solve(matrix, features.moving.affine)
        affine[:3, 3] += shift_mm
        moving = onto_grid(Volume(features.moving.data, affine), fixed, fill=0).data[mask]
        if not (mask.any() and moving.std() and fixed.data[mask].std()):
            return 0.0
        return float(np.corrcoef(fixed.data[mask], moving)[0, 1])

    return list(map(correlate, shifts_mm))
