import shutil
from collections import Counter

import numpy as np
import pytest
from faults import rewrite
from geometry import stored_as

import sct
from sct.data.cases import Case, find_cases
from sct.data.plan import make_plan
from sct.data.slices import CaseSlices, shuffled
from sct.data.split import SIDES, Split, split_patients


def plan_of(root, split=(3, 1, 1), seed=0, check="exclude", paired=True, spacing_mm=0.0):
    return make_plan(find_cases(root), Split(split, seed), check, spacing_mm, paired)


def named(count):
    ids = [f"2P{'ABC'[index % 3]}{index:03}" for index in range(count)]
    return [[Case(name, source=f"/data/{name}/cbct.mha")] for name in ids]


def test_both_synthrad_layouts_are_found_at_any_depth(tmp_path):
    for name in (
        "Task2/pelvis/2PA001/CBCT.nii.gz",
        "Task2/pelvis/2PA001/ct.nii.gz",
        "Task2/pelvis/overview/2PA001.png",
        "année 2025/AB/2ABB002/cbct.mha",
        "année 2025/AB/2ABB002/._cbct.mha",
        "año/one/day1/ct.nrrd",
        "año/two/day1/ct.nrrd",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "año/loop").symlink_to(tmp_path)
    cases = {case.id: case for case in find_cases(tmp_path)}
    assert set(cases) == {"2PA001", "2ABB002", "año/one/day1", "año/two/day1"}
    assert cases["2PA001"].is_pair and not cases["2ABB002"].is_pair
    assert cases["2ABB002"].centre == "ABB"


def test_the_split_is_seeded_disjoint_and_balanced():
    for seed in range(10):
        sides = split_patients(named(180), Split((35, 15, 10), seed))
        assert [len(cases) for cases in sides.values()] == [35, 15, 10, 120]
        assert len({case for cases in sides.values() for case in cases}) == 180
        for side in SIDES:
            counts = Counter(case.centre for case in sides[side])
            assert all(
                abs(counts[centre] - len(sides[side]) / 3) < 1.5 for centre in ("PA", "PB", "PC")
            )
        assert sides == split_patients(named(180)[::-1], Split((35, 15, 10), seed))
        assert sides != split_patients(named(180), Split((35, 15, 10), seed + 1))


@pytest.mark.parametrize(
    ("available", "asked", "expected"),
    [(12, (35, 15, 10), [7, 3, 2]), (3, (35, 15, 10), [1, 1, 1]), (10, (54, 6, 0), [9, 1, 0])],
)
def test_too_few_patients_scale_the_split(available, asked, expected):
    sides = split_patients(named(available), Split(asked))
    assert [len(sides[side]) for side in SIDES] == expected


def test_under_three_patients_are_refused():
    with pytest.raises(sct.InputError, match="at least 3"):
        split_patients(named(2), Split((35, 15, 10)))


def test_one_patient_twice_is_never_on_both_sides(data_copy):
    again = shutil.copytree(data_copy / "0XA000", data_copy / "second fraction")
    rewrite(again / "cbct.nii.gz", lambda hu: hu + 5)
    sct.save(stored_as(sct.load(again / "ct.nii.gz"), (1, 0, 2), (1, -1, 1)), again / "ct.mha")
    (again / "ct.nii.gz").unlink()
    for seed in range(4):
        plan = plan_of(data_copy, (2, 2, 2), seed)
        sides = [{case.id for case in getattr(plan, side)} for side in SIDES]
        assert any({"0XA000", "second fraction"} <= side for side in sides)


def test_all_unreadable_patients_are_named_at_once(data_copy):
    (data_copy / "0XA000/ct.nii.gz").write_bytes(b"junk")
    rewrite(data_copy / "0XB004/mask.nii.gz", np.zeros_like)
    with pytest.raises(sct.InputError, match=r"(?s)0XA000.*damaged.*0XB004.*mask is empty"):
        plan_of(data_copy)


def test_a_ct_on_another_grid_is_resampled_with_air_beyond_it(data_copy, tmp_path):
    case = find_cases(data_copy)[0]
    whole = CaseSlices(case, (40, 40), 0, tmp_path / "a")
    ct = sct.load(case.ct)
    sct.save(stored_as(ct.with_data(ct.data[:, :, :5]), (2, 1, 0), (-1, 1, 1)), case.ct)
    part = CaseSlices(case, (40, 40), 0, tmp_path / "b")
    np.testing.assert_array_equal(part[4].ct, whole[4].ct)
    np.testing.assert_allclose(part[5].ct, 48 / 4095 - 1, atol=1e-6)


@pytest.mark.parametrize("spacing_mm", [0.0, 5.0])
def test_shuffling_is_seeded_and_visits_each_slice_once(data_set, tmp_path, spacing_mm):
    plan = plan_of(data_set, spacing_mm=spacing_mm)
    cases = [CaseSlices(case, plan.extent, spacing_mm, tmp_path) for case in plan.train]

    def order(seed):
        return [each.cbct.sum() for each in shuffled(cases, seed)]

    stored = [case[index].cbct.sum() for case in cases for index in range(len(case))]
    assert len(stored) == sum(plan.slices)
    assert order(0) == order(0) != order(1)
    assert sorted(order(0)) == sorted(stored)


def test_unpaired_training_takes_single_images_but_no_held_out_patient(data_copy):
    (data_copy / "0XA000/ct.nii.gz").unlink()
    (data_copy / "0XB001/cbct.nii.gz").unlink()
    for folder in list(data_copy.iterdir())[:]:
        if len(list(folder.glob("c*.nii.gz"))) == 2:
            (data_copy / f"copy of {folder.name}").mkdir()
            shutil.copy(folder / "ct.nii.gz", data_copy / f"copy of {folder.name}")
    plan = plan_of(data_copy, (2, 1, 1), paired=False)
    trained = " ".join(case.id for case in plan.train)
    assert "0XA000+0XB001" in trained
    assert not any(case.id in trained for case in plan.validation + plan.test)
    assert "0XA000" not in str(plan_of(data_copy, (2, 1, 1)).train)


def test_phantoms_hold_every_tissue_and_a_degraded_cbct(patient):
    inside = patient.ct.data[patient.mask.data > 0]
    for low, high in [(-1001, -700), (-130, -60), (20, 80), (400, 1500)]:
        assert np.mean((inside > low) & (inside < high)) > 0.01
    assert sct.evaluate(patient.cbct, patient.ct, patient.mask)["mae"] > 80


def test_a_ct_with_an_offset_is_no_target_even_with_no_check(data_copy):
    rewrite(data_copy / "0XA000/ct.nii.gz", lambda ct: ct + 1024)
    with pytest.raises(sct.InputError, match=r"with an offset.*0XA000"):
        plan_of(data_copy, check="off")


def test_a_gan_sees_no_tissue_where_the_ct_ends(patient, tmp_path):
    sct.save(patient.cbct, tmp_path / "p/cbct.nii")
    sct.save(patient.ct.with_data(patient.ct.data[:, :, :-2]), tmp_path / "p/ct.nii")
    slices = CaseSlices(find_cases(tmp_path)[0], (40, 40), 0, tmp_path / "cache")
    assert slices[0].cbct.max() > -0.8
    np.testing.assert_array_equal(slices[7].cbct, slices[7].ct)
