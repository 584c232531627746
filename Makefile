# Each command sets up the environment that it needs, on first use.
PYTHON ?= python3
CUDA ?= 12
DEMO := .venv-cuda$(CUDA)
# The tests take their references from torch, whose PyPI build brings CUDA 13.
TEST := .venv-test

.PHONY: demo test test-full test-sample lint

demo: $(DEMO)/installed
	$(DEMO)/bin/python -m cupyops.demo $(ARGS)

test: $(TEST)/installed
	$(TEST)/bin/pytest -n auto $(ARGS)

test-full: $(TEST)/installed
	$(TEST)/bin/pytest -n auto -m full $(ARGS)

test-sample: $(TEST)/installed
	$(TEST)/bin/pytest -n auto -m full --share 0.02 --seed $$(git rev-parse HEAD) $(ARGS)

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	find kernels_cu cupysim -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' | xargs $(TEST)/bin/clang-format --dry-run -Werror

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[cuda$(CUDA),demo]'
	touch $@

# CuPy is the oldest that is supported.
$(TEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[cuda13,demo,test,lint]' 'cupy-cuda13x==14.2.*' torch==2.13.0
	touch $@
