PYTHON ?= python3
# More than there are cores, since the tests spend much of their time waiting.
JOBS ?= 4
BIN := .venv/bin
TYPESCRIPT := clients/typescript
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: conformance demo test test-long test-pgbouncer test-oldest-postgres lint bench chaos
.PHONY: test-typescript typescript-types lock docs reference

demo: .venv/.installed
	$(BIN)/skillyard demo

# A sandboxed process cannot save bytecode, so it is compiled here.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q platform workers
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Some of these take over a minute alone, and three times as long while others share the cores.
test-long:
	LONG_TESTS=1 PYTEST_TIMEOUT=600 $(MAKE) test

# The tests that lean hardest on Postgres, for other servers than the embedded one.
CORE := $(addprefix tests/calls/test_,trees.py effects.py waits.py policies.py recovery.py money.py output.py) \
	$(addprefix tests/operations/test_,encryption.py pruning.py user_data.py) tests/store

test-pgbouncer:
	TEST_PGBOUNCER=1 $(MAKE) test ARGS="$(or $(ARGS),$(CORE))"

test-oldest-postgres:
	TEST_POSTGRES=14 $(MAKE) test ARGS="$(or $(ARGS),$(CORE) tests/operations/test_backups.py)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/generate.py
	$(BIN)/lint-imports

# The image's packages. Versions stay as they are unless pyproject.toml rules them out, or with ARGS=--upgrade.
lock: .venv/.installed
	$(BIN)/python -m uv pip compile --quiet pyproject.toml --output-file deploy/requirements.txt --universal \
		--python-version 3.13 --generate-hashes --no-strip-extras --custom-compile-command "make lock" $(ARGS)

# The manual as a site with search. A broken link or anchor fails the build.
docs: .venv/.installed-docs
	$(BIN)/zensical build --clean --strict
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site"

# The pages on settings, commands and HTTP routes. They are committed, and a test fails when they are stale.
reference: .venv/.installed
	$(BIN)/python docs/generate.py

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

conformance: .venv/.installed-dev
	$(BIN)/python tests/protocols/conformance/run.py $(ARGS)

test-typescript: .venv/.installed $(TYPESCRIPT)/node_modules/.installed
	$(BIN)/python $(TYPESCRIPT)/generate.py --check
	$(BIN)/python $(TYPESCRIPT)/test/run.py

typescript-types: .venv/.installed $(TYPESCRIPT)/node_modules/.installed
	$(BIN)/python $(TYPESCRIPT)/generate.py

$(TYPESCRIPT)/node_modules/.installed: $(TYPESCRIPT)/package-lock.json
	cd $(TYPESCRIPT) && npm ci --no-audit --no-fund --loglevel error
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Skillyard needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# uv is several times faster than pip, and fills the cache from which tests/stack/test_installed.py installs.
.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/python -m uv pip install --quiet --compile-bytecode --editable '.[dev]'
	@touch $@ .venv/.installed

# An extra of pyproject.toml, such as bench or docs.
.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ .venv/.installed
