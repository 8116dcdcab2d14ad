"""The commands that the docs show, and the notebook."""

import contextlib
import re
import runpy
import shutil
import sys

import nbformat
import pytest
from conftest import REPOSITORY, TINY, run_page
from nbclient import NotebookClient

import sct
from sct.config import cascade, error_map, flatten, fqga, unet

# What each page takes for granted, from the folder in which the commissioning page has run.
SCANS = {"cbct_dicom": "exports/patient1/cbct", "ct_dicom": "exports/patient1/ct"}
NEEDS = {
    "README.md": ["exports"],
    "docs/daily-job.md": ["runs"],
    "docs/data.md": ["exports"],
    "docs/images.md": ["runs"],
    "docs/quality-control.md": ["runs", "scts"],
    "docs/training.md": ["pairs"],
    "docs/unet.md": ["runs", "cts", "pairs"],
}
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.xdist_group("unet")
@pytest.mark.parametrize("page", NEEDS)
@pytest.mark.usefixtures("no_drawing")
def test_a_pages_commands_run(page, site, tmp_path, request, monkeypatch):
    for name, there in (SCANS | {name: name for name in NEEDS[page]}).items():
        (tmp_path / name).symlink_to(site / there)
    if page == "docs/training.md":
        request.getfixturevalue("lax_convolutions")
    # Of these six patients, an estimator needs three to be held out.
    text = (REPOSITORY / page).read_text().replace("(700,150,150)", "(3,2,1)")
    with contextlib.chdir(tmp_path):
        assert run_page(text)
        for flags in re.findall(r"^python experiments/validate_sweep.py (.*)", text, re.MULTILINE):
            monkeypatch.setattr(sys, "argv", ["validate_sweep.py", *flags.split()])
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(REPOSITORY / "experiments/validate_sweep.py", run_name="__main__")
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(code, {})
            assert sct.load("sct.mha").shares_grid(sct.load("cbct_dicom"))


def test_no_page_with_commands_is_left_out():
    shown = {p for p in PAGES if re.search(r"^sct ", p.read_text(), re.MULTILINE)}
    assert shown == {REPOSITORY / page for page in (*NEEDS, "docs/commissioning.md")}


def test_links_and_named_files_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text := page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in (re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles)
        for file in re.findall(r"`((?:sct|experiments|tests)/[\w/]+\.py)", text):
            assert (REPOSITORY / file).exists(), (page.name, file)


def test_the_reference_names_every_config_key():
    text = (REPOSITORY / "docs/reference.md").read_text()
    keys = {key for base in (fqga, unet, cascade, error_map) for key in flatten(base().to_dict())}
    for key in keys - {"family", "model.estimator"}:
        assert f"`{key}`" in text or f"`.{key.partition('.')[2]}`" in text, key


@pytest.mark.xdist_group("faults")
def test_the_notebook_resumes_sweeps_and_shows_the_report(run_copy, data_set, tmp_path):
    # As a disconnect would leave it.
    shutil.rmtree(run_copy / "checkpoints/state/3")
    (run_copy / "results.json").unlink()
    notebook = nbformat.read(REPOSITORY / "notebooks/colab.ipynb", 4)
    (form,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    # Default flags would override each config's own schedule.
    assert 'FLAGS = ""' in form.source
    # A clone named sct in the working directory must not shadow the installed package.
    (tmp_path / "sct").mkdir()
    (tmp_path / "sct/__init__.py").write_text("raise ImportError")
    values = {"DATA": data_set, "RUN": run_copy, "CONFIG": "fqga_single", "FLAGS": " ".join(TINY)}
    form.source += "".join(f"\n{name} = {str(value)!r}" for name, value in values.items())
    # The kernel is reached through files, so that it opens no port.
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}})
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    shown = nbformat.writes(client.execute())
    for part in "Resuming after checkpoint 2", "Best by mae", "image/png", "Training report":
        assert part in shown
