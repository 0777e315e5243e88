PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
CONFIG ?=
PYTEST_ARGS ?= -n 3 --dist loadfile

# TensorRT is a system package on a Jetson, so the environment must see the system's packages where it is present.
HAS_TENSORRT := $(shell $(PYTHON) -c "import importlib.util as u; print('yes' if u.find_spec('tensorrt') else '')")
INSTALL = $(VENV)/bin/python -m pip install --quiet
BUILD_INPUTS = pyproject.toml hatch_build.py $(wildcard engines/*/kernel_sources/*) $(shell $(PYTHON) -I service/common/compilation.py)

.PHONY: run test test-slow test-arm lint

run: $(VENV)/.has-server
	exec $(VENV)/bin/abreast serve $(CONFIG) --port $(PORT)

test: $(VENV)/.has-tests
	$(VENV)/bin/python -m pytest -m 'not slow' $(PYTEST_ARGS)

test-slow: $(VENV)/.has-tests
	$(VENV)/bin/python -m pytest -m slow -n 3 --dist worksteal

# With TEST_ARM_LONG=1, more images and every command.
test-arm: $(VENV)/.has-tests
	tests/drivers/as-arm true
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal tests/arm

lint: $(VENV)/.has-tests
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

$(VENV)/.created:
	$(PYTHON) -m venv $(if $(HAS_TENSORRT),--system-site-packages) $(VENV)
	$(INSTALL) 'pip>=23'
	@touch $@

$(VENV)/.has-server: $(BUILD_INPUTS) $(VENV)/.created
	@echo "Installing into $(VENV); the first time takes a few minutes."
	$(INSTALL) --editable .
ifeq ($(HAS_TENSORRT),yes)
	PATH="/usr/local/cuda/bin:$$PATH" $(INSTALL) --editable '.[gpu]' || \
		echo "PyCUDA did not build, so the GPU stays unused. Install the CUDA toolkit, then: $(INSTALL) -e '.[gpu]'"
endif
	@touch $@

$(VENV)/.has-tests: $(BUILD_INPUTS) $(VENV)/.created
	$(INSTALL) --editable '.[test,lint]'
	@touch $@
