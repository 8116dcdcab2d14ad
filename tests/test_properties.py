"""Seeded property tests, with damaged headers and extreme shapes. SCT_EXAMPLES sets how many."""

import contextlib
import gzip
import json
import os
import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from exports import export, series
from geometry import ORDERS, stored_as
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

import sct
from sct.imaging.scan import find_body
from sct.preprocessing.geometry import onto_grid, respace
from sct.preprocessing.intensity import to_hu
from sct.preprocessing.padding import extent_for, pad, unpadded

EXAMPLES = int(os.environ.get("SCT_EXAMPLES", 60))
seeded = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
sides = st.sampled_from([1, 2, 3, 6, 7, 8, 33, 130])
spacings = st.sampled_from([1e-3, 0.3, 1.0, 2.5, 40.0, 1e4])
SMALL = sct.Volume(np.arange(480, dtype=np.int16).reshape(10, 8, 6), np.diag([1, 2, 3, 1]))
WORDS = [b"0", b"-1", b"nan", b"inf", b"1e30", b"40000", b"1200", b"", b"x", b"\xff\xfe", b"1 1"]


@st.composite
def volumes(draw, shapes=st.tuples(sides, sides, sides), spacings=spacings):  # noqa: B008
    rng, shape = np.random.default_rng(draw(st.integers(0, 9))), draw(shapes)
    hu = rng.normal(*draw(st.sampled_from([(0, 300), (0, 0), (1000, 50), (-900, 200)])), shape)
    hu[: draw(st.integers(0, 2))] = -1000
    return sct.Volume(hu.astype("f4"), np.diag([draw(spacings) for _ in shape] + [1]))


@contextlib.contextmanager
def result_or_refusal(most_mb=300):
    """Counts the pages that are touched, and NumPy's arrays, whose pages are larger."""
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    tracemalloc.start()
    try:
        with contextlib.suppress(sct.InputError):
            yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    assert faults * resource.getpagesize() < 1e9 and peak < most_mb * 1e6


def spoilt(content, header, data):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, header - 1))
        new = data.draw(st.sampled_from(WORDS) | st.binary(min_size=1, max_size=4))
        content[at : at + data.draw(st.sampled_from([len(new), len(new), 1]))] = new
    return bytes(content)


def read_and_use(path, most_mb=300):
    with result_or_refusal(most_mb):
        volume = sct.load(path)
        assert volume.data.dtype == np.float32 and volume.data.ndim == 3
        sct.evaluate(volume, SMALL, multiscale=False)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".nrrd"])
@seeded
@given(st.data())
def test_a_damaged_header_is_read_or_refused(suffix, data):
    with tempfile.TemporaryDirectory() as folder:
        sct.save(SMALL, path := Path(folder, "image" + suffix.removesuffix(".gz")))
        content = spoilt(path.read_bytes(), 348, data)
        path = path.with_name("image" + suffix)
        path.write_bytes(gzip.compress(content) if suffix.endswith("gz") else content)
        read_and_use(path)


@seeded
@given(st.data())
def test_a_damaged_dicom_file_is_read_or_refused(data):
    with tempfile.TemporaryDirectory() as folder:
        datasets = series(SMALL, SeriesInstanceUID="1.2.3")
        for number, dataset in enumerate(datasets):
            dataset.SOPInstanceUID = f"1.2.3.{number}"
        export(datasets, Path(folder))
        file = sorted(Path(folder).iterdir())[data.draw(st.integers(0, 5))]
        file.write_bytes(spoilt(file.read_bytes(), len(file.read_bytes()) - 160, data))
        # Python reserves what a damaged length claims, but touches only what the file holds.
        read_and_use(folder, most_mb=4400)


NUMBERS = ("PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient", "RescaleSlope")


@pytest.mark.filterwarnings("ignore::UserWarning")
@seeded
@given(
    st.sampled_from([*NUMBERS, "RescaleIntercept", "Rows", "NumberOfFrames", "BitsStored"]),
    st.sampled_from([0, 1, 3, 65535]),
    st.sampled_from([0, 1, 2, 3, 6]),
    st.sampled_from([1, 6]),
)
def test_an_absurd_dicom_attribute_is_read_or_refused(keyword, value, count, files):
    datasets = series(SMALL)
    for dataset in datasets[:files]:
        setattr(dataset, keyword, [value] * count if keyword in NUMBERS else value)
    with tempfile.TemporaryDirectory() as folder:
        export(datasets, Path(folder))
        read_and_use(folder)


@pytest.mark.parametrize("suffix", [".nii", ".mha", ".nrrd"])
def test_a_small_file_that_claims_gigabytes_allocates_none(suffix, tmp_path):
    sct.save(SMALL, path := tmp_path / f"image{suffix}")
    sizes = [np.array(shape, "<i2").tobytes() for shape in ([10, 8, 6], [1000] * 3)]
    path.write_bytes(path.read_bytes().replace(b"10 8 6", b"1000 1000 1000").replace(*sizes))
    with result_or_refusal(20), pytest.raises(sct.InputError, match="cut short"):
        sct.load(path)


@seeded
@given(volumes(), st.sampled_from(["cbct", "mr"]))
def test_any_volume_has_a_body_or_is_refused(volume, kind):
    with result_or_refusal():
        body = find_body(volume, None, kind)
        assert body.mask.any() and (body.image.data[~body.mask] == -1000).all()
        body.at(body.working_spacing((1.0, 2.0)))


@seeded
@given(st.tuples(sides, sides), st.tuples(sides, sides))
def test_padding_can_be_undone(size, trained):
    hu = np.random.default_rng(0).uniform(-1000, 3000, size)
    padded = pad(hu, extent := extent_for(size, trained))
    assert min(padded.shape) >= 32 and not any(n % 4 for n in padded.shape)
    np.testing.assert_allclose(to_hu(padded[unpadded(size, extent)]), hu, atol=0.01)


@seeded
@given(volumes(spacings=st.floats(0.5, 4)), st.floats(2, 20), st.sampled_from(ORDERS))
def test_resampling_keeps_the_extent_and_the_range_in_any_axis_order(volume, spacing_mm, order):
    result = respace(volume, np.full(3, spacing_mm))
    extents = [v.data.shape * v.spacing_mm for v in (result, volume)]
    np.testing.assert_allclose(*extents)
    assert (
        volume.data.min() - 0.01
        <= result.data.min()
        <= result.data.max()
        <= volume.data.max() + 0.01
    )
    there = [onto_grid(v, result).data for v in (volume, stored_as(volume, *order))]
    np.testing.assert_allclose(*there, atol=0.1)


@settings(seeded, max_examples=EXAMPLES // 2)
@given(volumes(), st.sampled_from([0, 1, 100, 1e6]))
def test_metrics_are_bounded_symmetric_and_equal_scikit_image(ct, noise):
    image = ct.with_data(np.random.default_rng(0).normal(ct.data, noise).astype("f4"))
    scores = json.loads(json.dumps(sct.evaluate(image, ct), allow_nan=False))
    assert scores["mae"] == pytest.approx(np.abs(image.data - ct.data).mean(), rel=1e-4)
    assert sct.evaluate(ct, image, multiscale=False)["ssim"] == scores["ssim"]
    if min(ct.data.shape) >= 7:
        x, y = (np.clip(v.data, -1024, 3000, dtype=float) + 1024 for v in (image, ct))
        expected = structural_similarity(x, y, data_range=4024)
        assert scores["ssim"] == pytest.approx(expected, abs=2e-5) and 0 <= scores["ms_ssim"] <= 1
