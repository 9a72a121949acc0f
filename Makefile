PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip, such as version pins.
PINS ?=
FORMS ?= wheel sdist git
# Extra arguments for pytest.
TESTS ?=
PARITY ?= tests/parity/test_*.py
# Extra arguments for benchmarks/gpu.py.
GPU ?=
TEXT ?= The house is wonderful.
export TEXT

.PHONY: translate test parity lint installs gpu

translate: $(VENV)/.has-test
	@$(VENV)/bin/decodax generate google-t5/t5-small --num_beams=4 -- "translate English to German: $$TEXT"

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -q -n 2 $(TESTS)

parity: $(VENV)/.has-test $(VENV)/.has-parity
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n 2 $(PARITY)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

# It installs nothing: links stand in for the package, and $(PYTHON) must have the rest.
gpu:
	mkdir -p build/gpu/decodax
	ln -sf $(addprefix "$(CURDIR)"/,api/__init__.py* configs layers decoding pretrained runtime) build/gpu/decodax/
	PYTHONPATH="$(CURDIR)/build/gpu:$$PYTHONPATH" $(PYTHON) benchmarks/gpu.py --report build/gpu/report.md $(GPU)

installs:
	.ci/installs $(PYTHON) $(FORMS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# The tests start many interpreters, each of which would otherwise compile what it imports.
$(VENV)/.has-%: setup.cfg | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet $(if $(filter test,$*),,--no-compile) --editable ".[$*]" $(PINS)
	@touch $@
