"""Test volumes, and ways to store the same one differently."""

import itertools

import numpy as np

from sct import Volume

MARKER_HU = 2000
ORDERS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)


def marked_volume():
    """Unequal sizes and spacings, every voxel different, and one off-centre marker."""
    data = np.random.default_rng(0).integers(-1000, 1000, (12, 10, 6)).astype(np.int16)
    data[2, 7, 1] = MARKER_HU
    affine = np.diag([-1.5, -2.0, 3.0, 1.0])
    affine[:3, 3] = 20, -35, 110
    return Volume(data, affine)


def marker_mm(volume):
    index = np.unravel_index(volume.data.argmax(), volume.data.shape)
    return (volume.affine @ [*index, 1])[:3]


def stored_as(volume, order, signs):
    data, affine = volume.data.transpose(order), volume.affine[:, [*order, 3]].copy()
    for axis in np.flatnonzero(np.array(signs) < 0):
        data = np.flip(data, axis)
        affine[:, 3] += affine[:, axis] * (data.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(data, affine)


def assert_same_in_patient_space(a, b, atol=0.0):
    """Looks every voxel of `a` up in `b` by its position."""
    assert a.data.size == b.data.size
    indices = np.indices(a.data.shape).reshape(3, -1)
    there = np.linalg.inv(b.affine) @ a.affine @ np.vstack([indices, np.ones(a.data.size)])
    np.testing.assert_allclose(there, there.round(), atol=0.01)
    assert there.min() > -0.5
    found = b.data[tuple(there[:3].round().astype(int))]
    np.testing.assert_allclose(found, a.data.ravel(), rtol=0, atol=atol)
