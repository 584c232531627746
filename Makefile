# Each command sets up the environment that it needs, on first use.
PYTHON ?= python3
CUDA ?= 12
DEMO := .venv-cuda$(CUDA)
# The tests take their references from torch, whose PyPI build brings CUDA 13.
TEST := .venv-test
# The peers need torchvision, and so another torch.
PEERS := .venv-peers
OLDEST := .venv-oldest-torch
# Tests start many processes, which share their bytecode. With the pad, malloc keeps NVRTC's memory between kernels.
PYTEST_ENV := PYTHONDONTWRITEBYTECODE= MALLOC_TOP_PAD_=134217728

.PHONY: demo bench test test-extended test-full test-sample test-peers test-oldest-torch lint

demo: $(DEMO)/installed
	$(DEMO)/bin/python -m cupyops.demo $(ARGS)

# It looks for a GPU first, since the environment takes minutes to install.
bench:
	@nvidia-smi --list-gpus >&2 || { echo "make bench needs an NVIDIA GPU, and found none." >&2; exit 1; }
	@$(MAKE) --no-print-directory $(TEST)/installed >&2
	@$(TEST)/bin/python -m bench.card $(ARGS)

test: $(TEST)/installed
	$(PYTEST_ENV) $(TEST)/bin/pytest -n auto -m 'not (extended or full or slow)' $(ARGS)

test-extended: $(TEST)/installed
	$(PYTEST_ENV) $(TEST)/bin/pytest -n auto -m 'extended and not (full or slow)' $(ARGS)

test-full: $(TEST)/installed
	$(PYTEST_ENV) $(TEST)/bin/pytest -n auto -m full $(ARGS)

test-sample: $(TEST)/installed
	$(PYTEST_ENV) $(TEST)/bin/pytest -n auto -m full --share 0.02 --seed $$(git rev-parse HEAD) $(ARGS)

test-peers: $(PEERS)/installed
	$(PYTEST_ENV) $(PEERS)/bin/pytest -n auto --dist loadfile tests/peers $(ARGS)

# The torch layer on the oldest torch that is supported. The two slow files left out reach no more of torch.
test-oldest-torch: $(OLDEST)/installed
	$(PYTEST_ENV) $(OLDEST)/bin/pytest -n auto tests/torch_layer tests/modules tests/*/test_torch.py tests/over_ranks/test_losses.py \
		$(addprefix --ignore tests/torch_layer/,test_examples.py test_statistics_over_ranks.py) $(ARGS)

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	find kernels_cu cupysim -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' | xargs $(TEST)/bin/clang-format --dry-run -Werror

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[cuda$(CUDA),demo]'
	touch $@

# CuPy is the oldest that is supported. Few of the modules are ever imported, so pip compiles none.
$(TEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[cuda13,demo,test,witness,lint]' 'cupy-cuda13x==14.2.*' torch==2.13.0
	touch $@

# Python 3.11's own pip cannot resolve torch's pin of cuda-toolkit. Few of the 6 GB are ever imported.
$(PEERS)/installed: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[cuda13,peers]'
	touch $@

# PyPI has only a CUDA build of this torch, which is installed as that of the peers is.
$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[cuda13,test]' 'cupy-cuda13x==14.2.*' torch==2.11.0
	touch $@
