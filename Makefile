PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed
AGENTS := .venv/agents
TRAINERS := .venv/trainers

# Much of a test of the server is waiting, so two cores keep three workers busy.
WORKERS ?= 3
QUICK_TESTS := common docs/test_pages.py executor lora models scheduler
# The tests start hundreds of processes, each of which would compile the sources again if bytecode were not kept.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(WORKERS)

.PHONY: demo test test-exhaustive test-quick lint check-wheel stubs bench gpu-check gpu-wheels

INPUTS := pyproject.toml setup.py constraints.txt $(shell find kernels/cpu/native -type f)

# All that a server needs, without the test tools.
$(RUNNABLE): $(INPUTS)
	@echo "Installing into .venv. This downloads torch and compiles the CPU kernels, which takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[gateway]'
	touch $@

$(INSTALLED): $(INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/oracles bitsandbytes speculators torchvision
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/packers autoawq gptqmodel
	touch $@ $(RUNNABLE)

# The client libraries that tests/agents runs. They import a small part of their code, so none is compiled ahead.
$(AGENTS)/installed: tests/agents/requirements.txt | $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(AGENTS)
	$(BIN)/pip --python $(AGENTS)/bin/python install --quiet --no-deps --no-compile --requirement $<
	touch $@

# TRL, and what it needs beside .venv. Only the trainer's own process has them on its path.
$(TRAINERS)/installed: scripts/rl/requirements.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(TRAINERS) --requirement $<
	touch $@

demo: $(RUNNABLE)
	$(BIN)/lorakeet demo

test: $(INSTALLED) $(AGENTS)/installed $(TRAINERS)/installed
	$(PYTEST) --dist loadfile -m "not exhaustive" $(ARGS)

test-exhaustive: $(INSTALLED) $(TRAINERS)/installed
	$(PYTEST) --dist worksteal -m exhaustive $(ARGS)

# For the inner loop: the parts that need neither a whole server nor Triton's interpreter.
test-quick: $(INSTALLED)
	$(PYTEST) --dist loadfile -k "not triton" $(addprefix tests/,$(QUICK_TESTS)) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) scripts/generate_stubs.sh --check

check-wheel: $(INSTALLED)
	scripts/check_wheel.sh

stubs:
	PYTHON=$(PYTHON) scripts/generate_stubs.sh

# ARGS are for the four workloads, which then run alone.
bench: $(INSTALLED)
	$(BIN)/python -m scripts.bench.workloads $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m scripts.bench.race)

# Installs nothing, so that it runs without a network on whatever torch and Triton the machine has.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m scripts.gpu_check $(ARGS)

# Downloads the small packages that such a machine may lack, into build/gpu-wheels.
gpu-wheels: $(INSTALLED)
	$(BIN)/python -m scripts.gpu_check.wheels $(ARGS)
