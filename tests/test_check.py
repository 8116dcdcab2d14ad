import json
import shutil

import numpy as np
import pytest
from faults import exchange, misregister, plant, rewrite

import sct
from sct.data.cases import find_cases
from sct.data.check import check_data_set
from sct.data.plan import make_plan
from sct.data.split import Split


@pytest.fixture
def head_neck(public_data, tmp_path):
    root = tmp_path / "head-neck"
    for path in (public_data / "head-neck").glob("*/*"):
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, root / path.parent.name / path.name)
    return root


@pytest.mark.parametrize("seed", [10, 11])
def test_every_planted_fault_is_found_and_nothing_else(head_neck, cli, seed):
    expected = plant(list(np.random.default_rng(seed).permutation(sorted(head_neck.iterdir()))))
    before = {path: path.read_bytes() for path in head_neck.glob("*/*")}
    patients = json.loads(cli("check", head_neck, "--json").out)["patients"]
    assert len(patients) == 60
    for patient in patients:
        verdict, words = expected.get(patient["id"], ("ok", ""))
        assert patient["verdict"] == verdict and words in patient["reason"], patient
        assert bool(patient["anomalous_slices"]) == (words == "[7]"), patient
    assert before == {path: path.read_bytes() for path in head_neck.glob("*/*")}


def test_misregistered_pairs_and_the_real_pair_pass(head_neck, public_data):
    rng = np.random.default_rng(12)
    for folder in sorted(head_neck.iterdir()):
        misregister(folder / "ct.nii.gz", rng, distance_mm=5, degrees=rng.uniform(-2, 2))
    (head_neck / "pancreas").symlink_to(public_data / "pancreas")
    findings = check_data_set(head_neck) + check_data_set(public_data / "pancreas")
    assert [finding.verdict for finding in findings] == ["ok"] * 62


@pytest.mark.parametrize("fault", ["swapped", "slice order"])
def test_faults_in_the_real_pair_are_found_with_no_cohort(public_data, tmp_path, fault):
    for path in (public_data / "pancreas/fraction-07").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    if fault == "swapped":
        exchange(tmp_path / "ct.nii.gz", tmp_path / "cbct.nii.gz")
    else:
        rewrite(tmp_path / "ct.nii.gz", lambda hu: hu[:, :, ::-1])
    (finding,) = check_data_set(tmp_path)
    assert finding.verdict == "repairable" and fault in finding.reason


def test_repairs_in_memory_restore_the_clean_pairs(head_neck, public_data):
    folders = sorted(head_neck.iterdir())
    plant(folders)
    shutil.rmtree(folders[9])  # unreadable, which stops a run
    plan = make_plan(find_cases(head_neck), Split((35, 15, 10)), "repair", 0, True)
    cases = {case.id: case for case in plan.train + plan.validation + plan.test}
    for folder in folders[:5]:
        for role, name in {"source": "cbct", "ct": "ct"}.items():
            clean = sct.load(public_data / "head-neck" / folder.name / f"{name}.nii.gz")
            np.testing.assert_array_equal(cases[folder.name].read(role).data, clean.data)
    assert not cases.keys() & {folder.name for folder in folders[5:11]}


def test_flagged_pairs_are_left_out_up_to_a_third(data_copy):
    def swap(name):
        exchange(data_copy / name / "ct.nii.gz", data_copy / name / "cbct.nii.gz")

    def plan(check):
        return make_plan(find_cases(data_copy), Split((4, 1, 1)), check, 0, True)

    swap("0XA000")
    swap("0XC002")
    left = plan("exclude")
    assert {entry["id"] for entry in left.flagged} == {"0XA000", "0XC002"}
    assert len(left.train + left.validation + left.test) == 4
    swap("0XB001")
    with pytest.raises(sct.InputError, match=r"3 of 6.*over a third"):
        plan("exclude")
    assert len(plan("repair").train) == 4
    swap("0XC002")  # back, since its CBCT has an offset, which no CT may have
    assert len(plan("off").train) == 4
