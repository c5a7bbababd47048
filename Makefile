ENV := .conda
BIN := $(ENV)/bin
SITE = $(shell "$(BIN)/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
# A machine that came with PyTorch needs no environment of ours to check its GPU.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)

.PHONY: env demo test lint gpu-check

env: $(ENV)/.installed

$(ENV)/.created: environment.yml
	$(if $(CONDA),,$(error Install micromamba, mamba or conda first: https://conda-forge.org/download))
	rm -rf "$(ENV)"
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/$(ENV)" --file environment.yml
	touch "$@"

# Neither Detectron2 nor spaCy's model is on PyPI, and conda-forge's Detectron2 would bring an older
# Python and PyTorch. So only their Python files are taken. Nothing here needs the compiled `_C`.
$(ENV)/.copied: $(ENV)/.created
	rm -rf "$(ENV)/scratch"
	"$(CONDA)" create --yes --quiet --no-deps --prefix "$(CURDIR)/$(ENV)/scratch" \
		--override-channels --channel conda-forge detectron2=0.6 spacy-model-en_core_web_sm=3.8
	find "$(ENV)/scratch" -type d \( -name detectron2 -o -name 'en_core_web_sm*' \) -prune \
		-exec cp -RL {} "$(SITE)" \;
	rm -rf "$(ENV)/scratch" "$(SITE)"/detectron2/_C.*
	touch "$(SITE)/detectron2/_C.py"
# For programs that import Detectron2 first: see mmcdet/utils/compat.py.
	echo "import mmcdet" >> "$(SITE)/detectron2/__init__.py"
	"$(BIN)/python" -W ignore -m compileall -q "$(SITE)/detectron2"
	touch "$@"

$(ENV)/.installed: $(ENV)/.copied pyproject.toml setup.py
	"$(BIN)/python" -m pip install --quiet --editable ".[dev,detectron2]"
# The tests' oracle for LVIS. Its own requirements, such as OpenCV, serve only its drawing code.
	"$(BIN)/python" -m pip install --quiet --no-deps lvis==0.5.3
	touch "$@"

demo: env
	"$(BIN)/mmcdet" demo

test: env
	"$(BIN)/python" -m pytest

gpu-check:
	"$(PYTHON)" -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'No CUDA device.')"
	"$(PYTHON)" -m pytest tests/test_cuda.py
	"$(PYTHON)" -m mmcdet benchmark --json output/gpu.json \
		--only recipe_ovcoco --only recipe_ovlvis --only recipe_aligndet

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
