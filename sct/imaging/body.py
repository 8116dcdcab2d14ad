"""Segmenting the patient, with bolus and limbs and without the couch."""

import numpy as np
from scipy import ndimage

from sct.errors import InputError
from sct.imaging.couch import COUCH_MM, find_couch
from sct.imaging.intensity import SOLID_HU, estimate_soft_tissue_hu
from sct.imaging.morphology import (
    close_mask,
    dilate_mask,
    fill_holes,
    open_mask,
    select_connected,
    to_radius,
)
from sct.preprocessing.geometry import bounding_box
from sct.volume import AIR_HU, Volume

# Half-widths. An immobilisation shell is thinner than the first, bolus and a chest wall are
# thicker than the second.
SHELL_MM = 0.7
WALL_MM = 1.5
# How far the nose and the ears protrude from the thick parts of the body.
APPENDAGE_MM = 25.0
# Half the width of an opening, such as a nostril, that still counts as inside.
GAP_MM = 5.0
# A separate thick component, such as a hand, is kept from this volume on.
MIN_COMPONENT_CM3 = 1.0
MIN_MR_COMPONENT_FRACTION = 0.004
# Thresholds as fractions of the contrast between air and soft tissue: for thick and thin parts.
TISSUE_FRACTION = 0.45
DENSE_FRACTION = 0.6


def segment_body(axial: Volume, margin_mm: float = 0.0) -> np.ndarray:
    """Return the body of a (slice, row, column) volume in HU, including its lungs and gas."""
    if axial.data.max() <= SOLID_HU:
        raise InputError(f"holds no body: every voxel is below {SOLID_HU:.0f} HU")
    spacing_mm = axial.spacing_mm
    # Scatter can put a CBCT's soft tissue hundreds of HU too low.
    contrast = min(0, estimate_soft_tissue_hu(axial.data)) - AIR_HU
    tissue = axial.data > AIR_HU + TISSUE_FRACTION * contrast
    box = bounding_box(tissue)
    tissue = tissue[box]
    # A shell that is thinner than a pixel reads well below tissue.
    dense = open_mask(tissue, to_radius(SHELL_MM, spacing_mm, minimum=0))
    dense &= axial.data[box] > AIR_HU + DENSE_FRACTION * contrast

    thick = open_mask(tissue, to_radius(COUCH_MM, spacing_mm))
    if not thick.any():
        raise InputError(f"holds no body: nothing in it is thicker than {2 * COUCH_MM:.0f} mm")
    labels, _ = ndimage.label(thick)
    main = labels == np.bincount(labels[thick]).argmax()
    found = find_couch(tissue, main, spacing_mm)
    couch = found.half_space
    if found.attached.any():
        thick &= ~found.attached
        labels, _ = ndimage.label(thick)
    sizes = np.bincount(labels[thick], minlength=1)
    near_couch = dilate_mask(couch, to_radius(COUCH_MM, spacing_mm)) & thick
    is_kept = sizes * spacing_mm.prod() >= 1000 * MIN_COMPONENT_CM3
    is_kept &= 2 * np.bincount(labels[near_couch], minlength=len(sizes)) < sizes
    is_kept[sizes.argmax()] = True
    trunk = is_kept[labels] & thick
    del labels

    dense &= ~couch & ~near_couch
    gap = to_radius(GAP_MM, spacing_mm)
    walls = open_mask(dense, to_radius(WALL_MM, spacing_mm))
    candidates = trunk | walls | (dense & dilate_mask(trunk, to_radius(APPENDAGE_MM, spacing_mm)))
    # Bolus need not touch the skin.
    seeds = trunk | (walls & dilate_mask(trunk, 2 * gap))
    body = np.zeros(axial.data.shape, bool)
    body[box] = fill_holes(close_mask(select_connected(candidates, seeds), gap))
    result = dilate_mask(body, to_radius(margin_mm, spacing_mm, minimum=margin_mm > 0))
    result[box] &= body[box] | ~(couch & tissue)
    return result


def segment_mr_body(signal: Volume, margin_mm: float) -> np.ndarray:
    """Return the body from the voxels of an axial MR that have signal. A couch has none."""
    gap = to_radius(GAP_MM, signal.spacing_mm)
    # Closing would join specks of noise into a body.
    solid = ndimage.uniform_filter(signal.data, (1, 3, 3), np.float32, "constant") > 0.5
    body = open_mask(fill_holes(close_mask(solid, gap)), gap)
    if not body.any():
        raise InputError(f"holds no body: nothing in it is thicker than {2 * GAP_MM:.0f} mm")
    labels, _ = ndimage.label(body)
    sizes = np.bincount(labels[body])
    body = (sizes > MIN_MR_COMPONENT_FRACTION * sizes.max())[labels]
    return dilate_mask(body, to_radius(margin_mm, signal.spacing_mm, minimum=margin_mm > 0))
