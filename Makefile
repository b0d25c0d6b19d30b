# Each target sets up what it needs, in its own folder under .venv.
PYTHON ?= python3
EXTRA ?= test
PROTOC = .venv/protoc/bin/python -m grpc_tools.protoc -I protos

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
	.venv/ci/bin/lint-imports --no-logo

# protoc names its modules after the folders under protos/, so they are moved to our package.
stubs: .venv/protoc/ready
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs $$(find protos -name '*.proto')
	$(PROTOC) --grpc_python_out=build/stubs $$(grep -rl '^service ' protos)
	perl -pi -e 's/\boutboard(?=\.v1 import|\.\w+\.\w+_pb2)/outboard_protocol/' build/stubs/*/*/*
	cp -R build/stubs/outboard/. protocol/outboard_protocol

# Stubs need a runtime at least as new as their generator, so it is the oldest that we support.
.venv/protoc/ready:
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/python -m pip install --quiet grpcio-tools==1.71.2
	touch $@

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
