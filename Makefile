ENV := .conda
BIN := $(ENV)/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: env demo test lint gpu-check

env: $(ENV)/.installed

$(ENV)/.created: environment.yml
	$(if $(CONDA),,$(error Install micromamba, mamba or conda first: https://conda-forge.org/download))
	rm -rf "$(ENV)"
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/$(ENV)" --file environment.yml
	touch "$@"

$(ENV)/.installed: $(ENV)/.created pyproject.toml setup.py
	"$(BIN)/python" -m pip install --quiet --editable ".[dev]"
# The tests' oracle for LVIS. Its own requirements, such as OpenCV, serve only its drawing code.
	"$(BIN)/python" -m pip install --quiet --no-deps lvis==0.5.3
	touch "$@"

demo: env
	"$(BIN)/mmcdet" demo

test: env
	"$(BIN)/python" -m pytest

gpu-check: env
	"$(BIN)/python" -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'No CUDA device.')"
	"$(BIN)/python" -m pytest tests/test_cuda.py
	"$(BIN)/mmcdet" benchmark --json output/gpu.json \
		--only ovcoco_step --only recipe_ovcoco --only recipe_ovlvis --only recipe_aligndet

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
