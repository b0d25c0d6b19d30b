# Each target sets up what it needs, in its own folder under .venv.
PYTHON ?= python3
EXTRA ?= test

.PHONY: demo test test-models lint stubs

demo: .venv/demo/ready
	.venv/demo/bin/python examples/digits.py

test: .venv/$(EXTRA)/ready
	.venv/$(EXTRA)/bin/python -m pytest

# Downloads and exports real models. ONLY is an expression for pytest's -k.
test-models: .venv/ci/ready
	.venv/ci/bin/python -m pytest tests/real_models -k '$(ONLY)'

lint: .venv/ci/ready
	.venv/ci/bin/ruff check .
	.venv/ci/bin/ruff format --check .
	.venv/ci/bin/mypy

stubs: .venv/protoc/ready
	.venv/protoc/bin/python -m grpc_tools.protoc -I protos --python_out=client --pyi_out=client \
		$$(find protos -name '*.proto')
	.venv/protoc/bin/python -m grpc_tools.protoc -I protos --grpc_python_out=client \
		$$(grep -rl '^service ' protos)

# Stubs need a runtime at least as new as their generator, so it is the oldest that we support.
.venv/protoc/ready:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/python -m pip install --quiet grpcio-tools==1.71.2
	touch $@

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
