PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := setup.py pyproject.toml $(shell find hip torch_ext/csrc torch_ext/build_support -type f ! -name '*.pyc')
CXX_FILES = $(shell find hip torch_ext tools tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# Or each of the tests' many processes would compile torch's Python again, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-thorough test-slow test-ptx test-engines cross lint

install:
	$(PYTHON) tools/install.py
	touch $(INSTALLED)

$(INSTALLED): $(SOURCES)
	$(MAKE) install

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m tools.emulator gfx942 sm_90a
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-thorough: $(INSTALLED)
	$(BIN)/python -m tools.emulator
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m '(thorough or interpreted) and not slow'

test-slow: $(INSTALLED)
	$(BIN)/python -m tools.emulator
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'slow and not interpreted'

test-ptx: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'interpreted and not slow'

test-engines: $(INSTALLED)
	ci/engines

cross: $(INSTALLED)
	$(BIN)/python -m tools.cross_compile $(TARGETS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
