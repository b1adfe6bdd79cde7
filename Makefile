PYTHON ?= python3
BIN := .venv/bin
OLDEST := torch==2.11.* torchvision==0.26.*
ON_TWO_CORES := --quiet --numprocesses 2 --dist worksteal
QUICK_TESTS := $(ON_TWO_CORES) -m 'not slow'

.PHONY: setup setup-llama demo check test test-slow test-oldest gpu-kit lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[text,diffusion,cluster,dev]'
	@# pip compiles on one core. Some packages ship files for other versions of Python, which don't compile.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib >/dev/null 2>&1 || true
	touch $@

# llama.cpp builds from source. zoo needs only its core library, which takes a third of the time.
setup-llama: setup
	CMAKE_ARGS='-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama-core.cmake' \
		$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[llama]'

demo: setup
	mkdir -p demo
	$(BIN)/zoo convert resnet18 demo/resnet18.safetensors --force
	$(BIN)/zoo convert resnet18 demo/resnet18.onnx --force
	$(BIN)/zoo validate resnet18
	$(BIN)/zoo validate resnet18 --candidate demo/resnet18.onnx

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK_TESTS) tests/project/test_backends.py tests/project/test_stored.py \
		tests/project/test_packaging.py tests/validate/test_allowances.py

test: setup
	OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest $(QUICK_TESTS)

test-slow: setup
	OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest $(ON_TWO_CORES) -m slow

.venv-oldest/installed: pyproject.toml constraints.txt
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	grep -Eiv '^(torch|torchvision|triton|nvidia-[^=]*)==' constraints.txt >.venv-oldest/constraints.txt
	.venv-oldest/bin/pip install --quiet --no-compile --constraint .venv-oldest/constraints.txt \
		$(OLDEST:%='%') --editable '.[text,diffusion,cluster,dev]'
	touch $@

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 .venv-oldest/bin/pytest $(QUICK_TESTS)

gpu-kit: setup
	$(BIN)/python scripts/gpu-kit

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
