import json

import numpy as np
import pytest
from conftest import assert_refused
from exports import FLIP, FRAME, export, registration, series
from scipy import ndimage
from scipy.spatial.transform import Rotation

import sct
from sct.data.cases import find_cases
from sct.data.phantoms import phantom
from sct.data.plan import make_plan
from sct.data.split import Split
from sct.preprocessing.geometry import onto_grid


@pytest.fixture(scope="module")
def pair():
    return phantom((64, 60, 30), np.random.default_rng(3))[:2]


def motion(volume, shift_mm, degrees):
    """A turn about the volume's middle, and a shift."""
    middle = (volume.affine @ [*np.array(volume.data.shape) / 2, 1])[:3]
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    matrix[:3, 3] = middle - matrix[:3, :3] @ middle + shift_mm
    return matrix


def prepare(cli, folder, cbct, ct, *flags):
    for name, volume in {"a.nii": cbct, "b.nii": ct}.items():
        sct.save(volume, folder / name)
    return cli("prepare", folder / "a.nii", folder / "b.nii", folder / "out", "--json", *flags)


def matrix_of(result):
    assert result.status == 0, result.err
    return np.array(json.loads(result.out)["cbct_to_ct_ras_mm"])


def largest_gap_mm(a, b, volume):
    indices = np.argwhere(volume.data > -500)[::20]
    points = volume.affine @ np.column_stack([indices, np.ones(len(indices))]).T
    return np.linalg.norm((a - b) @ points, axis=0).max()


@pytest.mark.parametrize("resampled", [False, True])
def test_the_real_pair_lands_in_the_same_place_after_a_known_move(
    resampled, public_data, tmp_path, cli
):
    cbct, ct = (sct.load(public_data / f"pancreas/fraction-07/{n}.nii.gz") for n in ("cbct", "ct"))
    unmoved = matrix_of(prepare(cli, tmp_path / "still", cbct, ct))
    move = motion(ct, [10, -10, 5], [0, 3, 4])
    moved = sct.Volume(ct.data, move @ ct.affine)
    found = matrix_of(prepare(cli, tmp_path, cbct, onto_grid(moved, ct) if resampled else moved))
    assert largest_gap_mm(found, move @ unmoved, cbct) < 2


def test_a_ct_from_anywhere_comes_back_onto_the_cbcts_grid(pair, tmp_path, cli):
    cbct, ct = pair
    move = motion(ct, [300, -150, 900], [2, 0, -6])
    found = matrix_of(
        prepare(cli, tmp_path, cbct, sct.Volume(ct.data[:, :, :24], move @ ct.affine))
    )
    assert largest_gap_mm(found, move, cbct) < 2
    written = [sct.load(tmp_path / f"out/{name}.nii.gz") for name in ("cbct", "ct", "mask")]
    assert all(volume.shares_grid(cbct) for volume in written)
    assert sct.evaluate(written[1], ct, written[2])["mae"] < 20
    assert (written[1].data[:, :, 25:] == -1000).all() and not written[2].data[:, :, 25:].any()
    assert (tmp_path / "out/checkerboard.png").stat().st_size > 1000
    assert_refused(prepare(cli, tmp_path, cbct, ct), "--force")


def test_deformable_registration_undoes_a_bend(pair, tmp_path, cli):
    cbct, ct = pair
    indices = np.indices(ct.data.shape).astype(float)
    indices[0] += 1.2 * np.sin(indices[1] / 7)
    bent = ct.with_data(ndimage.map_coordinates(ct.data, indices, order=3, mode="nearest"))
    errors = []
    for flags in ([], ["--deformable", "--force"]):
        assert prepare(cli, tmp_path, cbct, bent, *flags).status == 0
        written = (sct.load(tmp_path / f"out/{name}.nii.gz") for name in ("ct", "mask"))
        errors.append(sct.evaluate(ct, *written)["mae"])
    assert errors[1] < 0.7 * errors[0]


def test_a_failed_registration_is_refused_and_writes_nothing(pair, tmp_path, cli):
    cbct, ct = pair
    noise = np.random.default_rng(0).normal(0, 100, ct.data.shape)
    outline = ndimage.binary_fill_holes(ct.data > -500, np.ones((3, 3, 1)))
    for wrong in (np.where(outline, noise, -1000), ct.data[:, :, :6]):
        assert_refused(prepare(cli, tmp_path, cbct, ct.with_data(wrong)), "registration failed")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("onto", ["ct", "cbct"])
def test_a_registration_object_is_used_as_it_is(onto, pair, tmp_path, cli):
    cbct, ct = pair
    move = motion(ct, [40, -25, 60], [1, 2, 7])
    lps = FLIP @ move @ FLIP
    export(series(cbct), tmp_path / "cbct")
    export(
        series(sct.Volume(ct.data, move @ ct.affine), FrameOfReferenceUID="1.9"), tmp_path / "ct"
    )
    objects = {
        "ct": registration("1.9", {"1.9": np.eye(4), FRAME: lps}),
        "cbct": registration(FRAME, {"1.9": np.linalg.inv(lps)}),
    }

    def run(found):
        given = export([found], tmp_path / "reg")
        return cli(
            "prepare",
            tmp_path / "cbct",
            tmp_path / "ct",
            tmp_path / "out",
            "--registration",
            given,
            "--json",
            "--force",
        )

    np.testing.assert_allclose(matrix_of(run(objects[onto])), move, atol=1e-3)
    assert_refused(run(registration("1.9", {FRAME: np.linalg.inv(lps)})), "covers 0%")
    assert_refused(run(registration("7.7", {"8.8": lps})), "no rigid registration")


def test_a_folder_of_dicom_patients_goes_on_past_a_bad_one_and_can_be_checked(pair, tmp_path, cli):
    for name, patient_id in {"a mixed up": "P2", "b": "P1"}.items():
        export(series(pair[0]), tmp_path / "raw" / name / "CBCT")
        export(series(pair[1], PatientID=patient_id), tmp_path / "raw" / name / "CT")
    result = cli("prepare", tmp_path / "raw", tmp_path / "out", "--json")
    assert list(json.loads(result.out)["failed"]) == ["a mixed up"]
    assert_refused(result, "1 of 2", "a mixed up", "different patient IDs")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b"]
    assert "1 of 1 patients are ok" in cli("check", tmp_path / "out").out
    assert "1 of 1 patients are ok" in cli("check", tmp_path / "raw/b").out


def test_fractions_that_share_a_planning_ct_are_one_patient(data_copy, tmp_path, cli):
    cbct, ct, _ = phantom((56, 56, 12), np.random.default_rng(1))
    sct.save(ct, tmp_path / "ct.nii")
    for name, scan in {"first": cbct, "second": cbct.with_data(cbct.data[:, :, :-1])}.items():
        sct.save(scan, tmp_path / f"{name}.nii")
        args = tmp_path / f"{name}.nii", tmp_path / "ct.nii", data_copy / name
        assert cli("prepare", *args).status == 0
    plan = make_plan(find_cases(data_copy), Split((3, 2, 2)), "off", 0, paired=True)
    assert plan.patient_of["first"] == plan.patient_of["second"]
    assert len(set(plan.patient_of.values())) == 7
