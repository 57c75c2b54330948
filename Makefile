PYTHON ?= python3
BIN := .venv/bin
PYTEST := env OMP_NUM_THREADS=1 $(BIN)/pytest
STREAMING_TESTS := streaming or sound_server or broadcast
LOW_PRIORITY := nice -n 19
# Without cached bytecode, every subprocess of the tests compiles the package again.
unexport PYTHONDONTWRITEBYTECODE
# uv does not read pip's variables, and this one may point to a CPU build of torch.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

.PHONY: demo test test-streaming test-batch test-wheel lint kernels install

demo: install
	$(BIN)/streamguard protect examples/sample.flac --encoder ge2e -o out/sample.protected.flac --overwrite

test: kernels
	$(MAKE) --jobs 2 test-streaming test-batch

# These often wait for real-time audio, so they overlap the other jobs. Those have low priority, as these have deadlines.
test-streaming: kernels
	$(PYTEST) -k '$(STREAMING_TESTS)'

test-batch: kernels
	$(LOW_PRIORITY) $(PYTEST) -k 'not ($(STREAMING_TESTS))' --numprocesses 2 --dist loadfile

test-wheel: install
	$(LOW_PRIORITY) $(BIN)/python tests/wheel_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(LOW_PRIORITY) $(BIN)/mypy
	$(BIN)/lint-imports

# Otherwise every test process that starts before numba's cache exists compiles the guard itself.
kernels: install
	$(BIN)/python -c "import streamguard; streamguard.Guard('tests/stored/format-1.sgp').prepare(48000, 480)"

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -e '.[app,evaluation,dev]'
	touch $@
