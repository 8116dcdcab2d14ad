import numpy as np
import pytest
from geometry import ORDERS, stored_as

import sct
from sct.hu_table import GENERIC, HuTable, read_hu_table
from sct.thickness import Beams, points_in

LINEAR = HuTable((-1000, 3000), (0, 4), "linear")
AFFINE = np.array([[-1, 0, 0, 99.5], [0, -0.8, 0, 79.6], [0, 0, 3, -6], [0, 0, 0, 1]])
X, Y = AFFINE[0, 3] - np.arange(200)[:, None, None], AFFINE[1, 3] - 0.8 * np.arange(200)[:, None]
TABLE = "HU,ratio\n-1000,0.001\n0,1\n1500,1.85\n"


def volume(hu):
    return sct.Volume(np.broadcast_to(hu, (200, 200, 5)).astype(np.float32), AFFINE)


def test_slabs():
    slabs = volume(np.select([Y > 48, Y > 40, Y > 24], [-1000, 1000, -500], 0))
    angles = np.array([0, 30, 315])
    found = Beams(np.zeros((1, 3)), angles).thickness_mm(slabs, LINEAR)
    np.testing.assert_allclose(found, (16 + 8 + 24) / np.cos(np.radians(angles)), atol=0.2)


@pytest.mark.parametrize("order", ORDERS[::9])
def test_a_point_off_a_cylinders_axis_in_any_axis_order(order):
    cylinder = stored_as(volume(1000 * np.clip(70.5 - np.hypot(X, Y), 0, 1) - 1000), *order)
    angles, point = np.arange(0, 360, 20), np.array([30.0, -10, 0])
    # At 90 degrees the source is on the left, which is -x.
    along = point[:2] @ [-np.sin(np.radians(angles)), np.cos(np.radians(angles))]
    chord = np.sqrt(70**2 - point @ point + along**2) - along
    np.testing.assert_allclose(
        Beams(point[None], angles).thickness_mm(cylinder, LINEAR), chord, atol=0.3
    )


@pytest.mark.parametrize(
    ("position", "sides"),
    [("HFS", "AL"), ("FFS", "AR"), ("HFP", "PR"), ("FFP", "PL"), ("HFDR", "LP"), ("HFDL", "RA")],
)
def test_where_the_source_is_at_0_and_90_degrees(position, sides):
    ras = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0)}
    found = Beams(np.zeros((1, 3)), np.array([0, 90]), position).towards_source
    np.testing.assert_allclose(found, [ras[side] for side in sides], atol=1e-9)


def test_the_bound_is_the_thickness_of_the_error():
    body, beams = Y < 40, Beams(np.zeros((1, 3)), np.array([0]))
    found = beams.bounds_mm(volume(np.where(body, 0, -1000)), volume(50 * body), GENERIC)
    np.testing.assert_allclose(found, 40 * 0.05, atol=0.02)


def test_a_targets_points_spread_over_it():
    points = points_in(volume(np.hypot(X - 20, Y + 30) < 15))
    assert np.hypot(points[:, 0] - 20, points[:, 1] + 30).max() < 15
    np.testing.assert_allclose(points.mean(0), [20, -30, 0], atol=2)


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        b"0.001,-1000\n1,0\n1.85,1500",
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";").replace(".", ",").encode(),
        TABLE.replace(",", "\t").replace("-", "\u2212").encode(),
        "Größe 2, 120 kV,,\n\n,HU,RSP\nAir,-1000,1E-03\n,,\nWater,0,1\nB-200,1500,1.85\n".encode(
            "cp1252"
        ),
        b'"1500","1,85"\n"0","1"\n"-1000","0,001"\nMeasured in May',
    ],
)
def test_a_table_as_spreadsheets_save_it(content, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    table = read_hu_table(tmp_path / "t.csv")
    assert (table.hu, table.ratios) == ((-1000, 0, 1500), (0.001, 1, 1.85))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.replace("1500", '"1,500"'), "line 4.*thousands"),
        (TABLE.replace("0,1\n", "0,\n"), "line 3"),
        (TABLE.replace("0.001", "n/a"), "line 2"),
        (TABLE.replace("1.85", "1.85,1.9"), "line 4"),
        (TABLE.replace("1.85", "0.5"), "falls"),
        ("0,0\n1000,1\n2500,1.85", "must begin"),
        ("HU,ratio\n3071,2.6x\n1500,1.85\n0,1\n-1000,0", "line 2"),
        ("3O71;2,65\n1500;1,85\n0;1\n-1000;0", "line 1"),
        ("HU,ratio\n3071,\n1500,1.85\n0,1\n-1000,0", "line 2"),
        ("", "three rows"),
    ],
)
def test_a_doubtful_table_is_refused(content, cause, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(sct.InputError, match=cause):
        read_hu_table(tmp_path / "t.csv")
