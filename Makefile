PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := setup.py kernel_registry.py pyproject.toml $(shell find hip torch_ext/csrc -type f)
CXX_FILES = $(shell find hip torch_ext tools tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: install demo test test-slow test-engines cross lint

install:
	$(PYTHON) tools/install.py
	touch $(INSTALLED)

$(INSTALLED): $(SOURCES)
	$(MAKE) install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m tools.emulator
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m slow

test-engines: $(INSTALLED)
	ci/engines

cross: $(INSTALLED)
	$(BIN)/python -m tools.cross_compile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
