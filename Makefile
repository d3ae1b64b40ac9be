PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Development pins torch, so that results can be compared. The package itself takes any from 2.3.
TORCH = torch==2.13.0
# The pictures for the demo. With none, it draws some.
SRC ?= $(wildcard ../shared/data/photos)

# Without cached bytecode, every program that a test starts compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint tools models bench peers fuzz

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py $(if $(SRC),"$(SRC)")

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict wds_stages

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install -q atheris
	for parser in tar headers index state; do $(BIN)/python -m tests.fuzz $$parser -max_total_time=60 || exit 1; done

# The S3 server for the tests and benchmarks, which skip what needs it when it is absent.
tools: .tools/bin/weed
.tools/bin/weed:
	micromamba create -y -q -p "$(CURDIR)/.tools" -c conda-forge seaweedfs

# A pretrained chat model for one test, which is skipped without it.
models: $(VENV)/.dev
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir .models/SmolLM2-135M-Instruct \
		--include '*.json' --include '*.txt' --include model.safetensors

# Runs the benchmarks beside other loaders, which have environments of their own. SPDL needs FFmpeg.
peers: .venv-peers/.done $(VENV)/.dev
	$(BIN)/python -m benchmarks peers packing $(ARGS)
.venv-peers/.done: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q $(TORCH) -r $< -e ".[audio]"
	micromamba create -y -q -p "$(CURDIR)/.venv-peers/ffmpeg" -c conda-forge ffmpeg
	micromamba create -y -q -p "$(CURDIR)/.venv-peers/clips" -c conda-forge python=3.11 pip "torchcodec=0.10=cpu*"
	.venv-peers/clips/bin/python -m pip install -q decord==0.6.0 -e ".[audio,video]"
	touch $@

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TORCH) -e .
	touch $@

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ $(VENV)/.core
