PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-fast test-full test-lowest pytest e2e e2e-dapr conformance traces bench simulate fuzz chaos soak lint format protos crds pins clean

setup: $(READY)

# pip would compile on one core, and spend a quarter of that on a client that nothing imports.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Perdure needs Python 3.11 or later. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e '.[dev]'
	-$(BIN)/python -m compileall -qq -j0 -x '/kubernetes/(aio/)?client/(api|models)/.*[^_]\.py' $(VENV)/lib
	@touch $@

demo: $(READY)
	$(BIN)/perdure run --app-id orders --config examples/orders/config.yaml -- $(BIN)/python examples/orders/app.py

test: lint pytest

# The pure and simulated tests. None of them starts a server or a sidecar process.
FAST := core recovery signing/test_digests.py signing/test_recovery.py \
	simulation multi_app manifests benchmarks/test_results.py \
	limits/test_accounts.py limits/test_shares.py limits/test_under_faults.py \
	placement/test_assignment.py placement/test_faults.py placement/test_scenarios.py \
	scheduler/test_engine.py scheduler/test_service.py transport/test_faults.py \
	importing/test_conversion.py docs/test_links.py docs/test_runtime_map.py test_wiring.py \
	docs/test_limits.py replay/test_checks.py
test-fast: $(READY)
	$(BIN)/pytest -n 2 -m 'not slow' $(addprefix tests/,$(FAST))

# Every combination of layout, path and client, and every load at full size.
test-full: export PERDURE_TEST_FULL := 1
test-full: test

# The suites that lean on libraries, on the lowest version of each that pyproject.toml allows.
LOWEST := api cli manifests monitoring operator payloads scheduler stores tracing transport
test-lowest: $(READY)
	$(BIN)/python -m tests.support.lowest .venv-lowest
	PYTHONDONTWRITEBYTECODE= .venv-lowest/bin/pytest -n 3 --dist loadgroup $(or $(ARGS),$(addprefix tests/,$(LOWEST)))

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile Perdure.
pytest: $(READY)
	$(BIN)/python -m compileall -q cli common operator scheduler sidecar tests/support
	$(BIN)/pytest -n 3 --dist loadgroup

e2e: $(READY)
	e2e/run.sh

# The relay's tests, the shop example and a switch-over, against the real daprd that DAPRD names.
e2e-dapr: $(READY)
	@test -x "$(DAPRD)" || { echo "Name a daprd, as in: make e2e-dapr DAPRD=~/.dapr/bin/daprd" >&2; exit 2; }
	PERDURE_TEST_DAPRD="$(abspath $(DAPRD))" $(BIN)/pytest tests/relay $(ARGS)
	DAPRD="$(abspath $(DAPRD))" $(BIN)/pytest --confcutdir e2e/dapr e2e/dapr $(ARGS)

# The JavaScript, Go and Java SDKs against a real sidecar. Needs Node, Go, a JDK and Maven.
conformance: $(READY)
	cd e2e/conformance/js && npm ci --ignore-scripts --no-audit --no-fund
	cd e2e/conformance/go && go build
	cd e2e/conformance/java && mvn --batch-mode --quiet compile
	$(BIN)/pytest --confcutdir e2e/conformance e2e/conformance $(ARGS)

traces: $(READY)
	$(BIN)/pytest --confcutdir e2e/traces e2e/traces/check_collector.py

SEEDS ?= 1000
simulate: $(READY)
	$(BIN)/python -m tests.simulation 0 $(SEEDS)

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz 0 100 $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

SEED ?= 0
chaos: $(READY)
	$(BIN)/python -m tests.chaos --seed $(SEED)

MINUTES ?= 30
soak: $(READY)
	$(BIN)/python -m tests.soak --minutes $(MINUTES)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

protos: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -I common \
		--python_out=common --mypy_out=quiet:common common/perdure/wire/*.proto

crds: $(READY)
	$(BIN)/python -m crd_generator.generate crds charts/perdure/files/crds

# Rewrites constraints.txt from what is installed in the virtual environment.
pins: $(READY)
	$(BIN)/pip freeze --exclude-editable > constraints.txt

clean:
	rm -rf $(VENV) .venv-lowest .perdure .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache dist
