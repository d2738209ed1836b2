# Each target sets up what it needs, in .venv/ and in the testbed's cache.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TESTBED := $(BIN)/python -m tests.testbed

.PHONY: test test-fast test-platforms test-simulators test-architectures lint format generate docs demo cluster-up cluster-down images bench gpu-check gpu-pack

test: lint docs
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup $(ARGS)

test-fast: $(READY)
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup -m 'not (cluster or daemon or slow)' $(ARGS)

test-platforms: $(READY)
	$(BIN)/python -m tests.platforms $(ONLY)

test-simulators: $(READY)
	$(BIN)/python -m tests.simulators $(ONLY)

test-architectures: $(READY)
	$(BIN)/python -m tests.cuda.architectures $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(TESTBED) lint

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: $(READY)
	$(BIN)/python -m tests.generate

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "The manual is in dist/site/index.html."

demo: $(READY)
	$(TESTBED) demo

images:
	images/build.sh

cluster-up cluster-down: $(READY)
	$(TESTBED) $(@:cluster-%=%)

bench: $(READY)
	$(BIN)/pip install --quiet stable-baselines3==2.9.2
	$(BIN)/python -m tests.benchmarks $(ONLY)

ANY_PYTHON = $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))

# It installs nothing, so that it works offline, with whichever Python has torch.
gpu-check:
	PYTHONPATH=trainer$${PYTHONPATH:+:$$PYTHONPATH} $(ANY_PYTHON) -m tests.gpu $(STAGES)

gpu-pack:
	$(ANY_PYTHON) -m tests.gpu.offline $(or $(FOR_PYTHON),3.12)

# mjlab is there for its G1 model, and dm-control for one task. pip would complain of their other needs, so they go last.
$(READY): pyproject.toml tests/requirements.txt $(wildcard images/*/requirements.txt)
	@echo "Installing into .venv/. The first time, that is some gigabytes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(addprefix --constraint=,$(filter %.txt,$^)) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps mjlab==1.6.1 dm-control==1.0.54
	touch $@
