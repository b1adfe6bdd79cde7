PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[text,cluster,dev]'
	@# pip compiles on one core. Some packages ship files for other versions of Python, which don't compile.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib >/dev/null 2>&1 || true
	touch $@

demo: setup
	mkdir -p demo
	$(BIN)/zoo convert resnet18 demo/resnet18.safetensors --force
	$(BIN)/zoo convert resnet18 demo/resnet18.onnx --force
	$(BIN)/zoo validate resnet18
	$(BIN)/zoo validate resnet18 --candidate demo/resnet18.onnx

test: setup
	OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: setup
	$(BIN)/pytest --quiet -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
