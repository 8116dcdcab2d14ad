import numpy as np
import pytest
from geometry import ORDERS, marked_volume, stored_as

import sct
from sct.imaging.intensity import estimate_grey_scale
from sct.imaging.mr import signal
from sct.imaging.scan import find_body
from sct.preprocessing.geometry import crop, onto_grid, stored_slice_indices, to_axial
from sct.preprocessing.intensity import to_hu, to_unit
from sct.preprocessing.padding import canvas_for, extent_for, pad, unpadded


def stored_offset(data, spacing_mm=4):
    return estimate_grey_scale(to_axial(sct.Volume(data, np.diag([spacing_mm] * 3 + [1])))).offset


def test_the_window_is_fixed():
    np.testing.assert_allclose(to_unit(np.array([-3024, -1024, 3071, 9000])), [-1, -1, 1, 1])
    assert to_hu(to_unit(np.array([40.0]))) == pytest.approx(40, abs=1e-3)


@pytest.mark.parametrize("fill", [None, -1000, -1024, -3024])
@pytest.mark.parametrize("offset", [0, 1000])
def test_the_offset_is_found_whatever_lies_outside_the_field_of_view(patient, offset, fill):
    data = patient.cbct.data + offset
    assert stored_offset(data if fill is None else np.pad(data, 6, constant_values=fill)) == offset


def test_an_ideal_phantom_or_a_crop_without_air_has_no_offset(patient):
    ideal = np.select([patient.ct.data > 300, patient.ct.data > -500], [1000, 0], -1000)
    assert stored_offset(ideal) == 0
    assert stored_offset(np.maximum(patient.ct.data, -120)) == 0


def test_a_small_head_in_a_wide_field_has_its_offset_and_a_skull_has_none():
    radius = np.hypot(*np.indices((112, 112, 3))[:2] - 55.5)
    noise = np.random.default_rng(0).normal(0, 10, radius.shape)
    assert (
        stored_offset(np.select([radius < 21, radius < 52], [1000 + noise, noise], -1000)) == 1000
    )
    assert stored_offset(np.select([radius < 19, radius < 21], [noise, 1000 + noise], -1000)) == 0


def test_a_few_negative_values_do_not_make_hu_of_an_image(patient):
    rung = np.where(patient.ct.data > -500, 300.0, 3)
    rung[0, 0, 0] = -40
    for data in rung, to_unit(patient.ct.data):
        with pytest.raises(sct.InputError, match="not HU"):
            stored_offset(data)


def test_a_crop_returns_to_its_place_exactly():
    whole = marked_volume()
    part = crop(whole, box := np.s_[1:4, 2:5, 1:3])
    expected = np.full(whole.data.shape, -7, np.float32)
    expected[box] = part.data
    np.testing.assert_array_equal(onto_grid(stored_as(part, *ORDERS[9]), whole, -7).data, expected)


def test_the_offset_on_public_scans(public_data):
    for path in [*public_data.glob("head-neck/*/cbct*"), *public_data.glob("pancreas/*/cbct*")]:
        data, offset = sct.load(path).data, 1000 * path.parent.name.startswith("2HC")
        assert stored_offset(data) == offset
        assert stored_offset(data - offset + 1000) == 1000


def test_padding_reflects_then_adds_air_and_can_be_undone():
    hu = np.random.default_rng(0).uniform(-500, 500, (2, 9, 30))
    padded = to_hu(pad(hu, (37, 34)))
    rows, columns = unpadded((9, 30), (37, 34))
    assert padded.shape == (2, *canvas_for((37, 34))) == (2, 40, 36)
    np.testing.assert_allclose(padded[:, rows, columns], hu, atol=1e-3)
    np.testing.assert_allclose(padded[:, rows.start - 2, columns], hu[:, 2], atol=1e-3)
    np.testing.assert_allclose(padded[:, 37:], -1000, atol=1e-3)


def test_larger_bodies_share_a_few_sizes():
    assert extent_for((50, 61), (63, 61)) == (63, 61)
    assert extent_for((64, 230), (63, 61)) == (64, 256)


def test_every_axis_order_gives_the_same_axial_slices():
    expected = marked_volume().data.T
    for order, signs in ORDERS:
        stored = stored_as(marked_volume(), order, signs)
        np.testing.assert_array_equal(to_axial(stored).data, expected)
        lowest = stored.data.take(stored_slice_indices(stored)[0], order.index(2))
        assert lowest.sum() == expected[0].sum()


def test_resampling_is_linear_and_fills_with_air():
    ramp = sct.Volume(np.indices((8, 4, 4))[0] * 10.0, np.eye(4))
    grid = sct.Volume(np.zeros((8, 4, 4)), np.eye(4) + np.eye(4, k=3) * 4.25)
    expected = [42.5, 52.5, 62.5, 70, -1000, -1000, -1000, -1000]
    np.testing.assert_allclose(onto_grid(ramp, grid).data[:, 1, 1], expected)


def test_an_mr_near_1000_is_no_cbct_and_a_shaded_cbct_is_no_mr(public_data):
    for path in sorted(public_data.glob("mr-brain/*/mr.nii.gz"))[::10]:
        mr = sct.load(path)
        mr = mr.with_data(mr.data * 1000 / np.median(mr.data[signal(mr.data)]))
        assert find_body(mr, kind="mr").mask.any()
        with pytest.raises(sct.InputError, match="MR"):
            find_body(mr)
    cbct = sct.load(public_data / "pancreas/fraction-07/cbct.nii.gz")
    cbct = cbct.with_data(np.maximum(cbct.data + 1000, 0))
    assert find_body(cbct).offset == 1000
    with pytest.raises(sct.InputError, match="as a CBCT with an offset"):
        find_body(cbct, kind="mr")
