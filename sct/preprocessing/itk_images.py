"""Conversion between `Volume` and SimpleITK's images."""

import numpy as np
import SimpleITK as sitk

from sct.volume import LPS_TO_RAS, Volume


def to_image(volume: Volume) -> sitk.Image:
    data = volume.data.view(np.uint8) if volume.data.dtype == bool else volume.data
    image = sitk.GetImageFromArray(data.T, isVector=False)
    lps = LPS_TO_RAS @ volume.affine
    image.SetSpacing(volume.spacing_mm.tolist())
    image.SetDirection((lps[:3, :3] / volume.spacing_mm).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    return image


def from_image(image: sitk.Image) -> Volume:
    """`image` must be 3D, with one value per voxel."""
    return Volume(sitk.GetArrayFromImage(image).T, get_affine(image))


def get_affine(image: sitk.Image) -> np.ndarray:
    """Return the affine to RAS mm of the first three axes. A 2D image is one slice."""
    rank = image.GetDimension()
    count = min(rank, 3)
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    lps = np.eye(4)
    lps[:count, :count] = steps[:count, :count]
    lps[:count, 3] = image.GetOrigin()[:count]
    return LPS_TO_RAS @ lps
