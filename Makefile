PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# pip compiles what it installs, but not an editable project, and some systems never cache bytecode by themselves.
COMPILE := $(BIN)/python -m compileall -q -x '/(\.|tests|benchmarks)' .

.PHONY: run test test-system test-local-llm lint lock

run: .venv/.installed
	@exec $(BIN)/pulse up

test: .venv/.installed-extras
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder --ignore tests/system

# Needs root, and the servers that .ci/run installs.
test-system: .venv/.installed-extras
	$(BIN)/pytest -n 3 --dist loadfile tests/system

# Needs ollama on PATH. Downloads a 270 MB model from Hugging Face once.
test-local-llm: .venv/.installed-extras
	@$(INSTALL) huggingface-hub
	$(BIN)/python benchmarks/local_llm.py

lint: .venv/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

# Needs uv. Versions that are already locked stay; add UPGRADE=--upgrade to move them.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.15 \
		--no-header --no-annotate --quiet $(UPGRADE) --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Pulse needs Python 3.15 or newer. Try: make run PYTHON=python3.15" if sys.version_info < (3, 15) else 0)'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Pulse into .venv. The first time takes a minute or two."
	@$(INSTALL) --editable .
	@$(COMPILE)
	@touch $@

.venv/.installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Pulse and every extra into .venv."
	@$(INSTALL) --editable '.[dev,mysql,postgres,relevance]'
	@$(COMPILE)
	@touch $@ .venv/.installed
