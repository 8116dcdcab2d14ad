PYTHON ?= $(shell python$$(cat .python-version) -c "import sys; print(sys.executable)" 2>/dev/null || echo python3)
BIN := .venv/bin
DEMO := runs/demo
PATIENT := $(DEMO)/new/0XA000

.PHONY: demo test lint wheel install

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/sct train --config=unet --workdir=$(DEMO)/model --config.data.split="(24,12,12)" \
		--config.model.width=0.75 --config.model.levels=3 --config.train.epochs=3
	$(BIN)/sct train --config=qc_map --workdir=$(DEMO)/qc --config.data.root=$(DEMO)/model \
		--config.model.members=2 --config.train.epochs=10
	$(BIN)/sct simulate $(DEMO)/new --patients=1 --seed=1 --force
	@# The status 3 is a verdict, not an error.
	$(BIN)/sct translate $(DEMO)/model $(PATIENT)/cbct.nii.gz $(DEMO)/sct.nii.gz --force \
		--qc $(DEMO)/qc --planning-ct $(PATIENT)/ct.nii.gz --report $(DEMO)/report.html || [ $$? = 3 ]
	$(BIN)/sct evaluate $(DEMO)/sct.nii.gz $(PATIENT)/ct.nii.gz --mask $(PATIENT)/mask.nii.gz
	@echo "Open $(DEMO)/report.html"

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs the built wheel outside the checkout, beside the libraries of .venv, and uses it there.
wheel: install
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --outdir $$away . >/dev/null; \
	$(BIN)/python -m venv --without-pip $$away/env; \
	$(BIN)/pip --python $$away/env install --quiet --no-deps $$away/*.whl; \
	realpath .venv/lib/*/site-packages > $$(echo $$away/env/lib/*/site-packages)/libraries.pth; \
	cd $$away; \
	env/bin/sct train --config=unet --config.data.split="(2,1,0)" --config.model.levels=1 \
		--config.data.phantom_shape="(32,32,4)" --config.train.epochs=1 --config.train.steps=1; \
	env/bin/sct translate runs/unet runs/unet/made/phantoms/0XA000/cbct.nii.gz dicom --report report.html
