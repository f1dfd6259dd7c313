PYTHON ?= python3
VENV ?= .venv
XLA_VENV ?= .venv-xla

ON_ALL_CORES = -n auto --maxprocesses 8 --dist loadgroup

# The tests start many interpreters, and each would compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow lint test-gpu test-big test-xla bench

# Train on scikit-learn's digits, offline.
demo: $(VENV)/.has-train
	$(VENV)/bin/longstride train digits

# mypy uses one core, so it runs beside pytest.
test: $(VENV)/.has-test
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

test-quick: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(ON_ALL_CORES) -m "not slow"

# The tests that train for longer or on several ranks, kill and restart jobs, install the package, or compile for long.
test-slow: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(ON_ALL_CORES) -m slow

lint: $(VENV)/.has-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The tests that need a GPU, and all the Triton tests on it instead of in the interpreter.
test-gpu: $(VENV)/.has-test
	$(VENV)/bin/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
	$(VENV)/bin/pytest -k "gpu or triton or graphs or replays or quantised_state"

test-big: $(VENV)/.has-test
	LONGSTRIDE_TEST_BIG=1 $(VENV)/bin/pytest -m big

# Every dependency at its declared minimum, with torch-xla, which needs that torch and a shared libpython.
# Only the files that mention a marker are collected, because others import libraries that this environment lacks.
test-xla: $(XLA_VENV)/.ready
	LD_LIBRARY_PATH="$$($(XLA_VENV)/bin/python -c "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"):$$LD_LIBRARY_PATH" \
	PJRT_DEVICE=CPU OMP_NUM_THREADS=1 $(XLA_VENV)/bin/pytest $(ON_ALL_CORES) -m "minimums or xla" \
		$$(grep -rlE --include='test_*.py' 'mark\.(minimums|xla)' tests)

bench: $(VENV)/.has-test
	$(VENV)/bin/longstride bench

$(VENV)/bin/python $(XLA_VENV)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.has-train: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet -e ".[train]"
	touch $@

$(VENV)/.has-test: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet -e ".[train,test]"
# Its optimizers need only these two packages. Its other dependencies are large, and would downgrade ours.
	$(VENV)/bin/python -m pip install --quiet --no-deps torchtitan==0.4.0 spmd-types==0.3.1
	touch $@ $(VENV)/.has-train

$(XLA_VENV)/.ready: pyproject.toml | $(XLA_VENV)/bin/python
	$(XLA_VENV)/bin/python -m pip install --quiet $$($(PYTHON) tests/minimums.py) torch-xla==2.9.0 \
		hypothesis mlperf-logging omegaconf pytest pytest-timeout pytest-xdist safetensors timm transformers -e ".[train]"
	touch $@
