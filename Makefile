VENV := .venv
PYTHON := $(VENV)/bin/python
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
NATIVE_SOURCES := $(shell find csrc -type f)
DATA_FLAG := $(if $(DATA),--data "$(DATA)")
# gpu-check uses what is installed, and never creates the environment.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),python3)
# The newest CUDA that the NVIDIA driver runs. It is empty where there is no driver.
DRIVER_CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version *: *([0-9]+\.[0-9]+).*/\2/p' | head -n 1)

define plain_venv
python3 -m venv $(VENV)
$(PYTHON) -m pip install "torch==2.10.*" "torchvision==0.25.*" "setuptools<82" wheel ninja
$(PYTHON) -m pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git
endef

.PHONY: env demo test lint bench gpu-check

env: $(VENV)/.installed

ifeq ($(KCPNET_CUDA),0)
FOR_GPU :=
else ifneq ($(filter 9.% 10.% 11.%,$(DRIVER_CUDA)),)
$(warning The NVIDIA driver runs CUDA $(DRIVER_CUDA) and PyTorch needs 12.0, so this environment is for the CPU. \
  Upgrade the driver to 525 or later, and remove $(VENV).)
else
FOR_GPU := $(DRIVER_CUDA)
endif
# No toolkit after 13.0 has been tested.
TOOLKIT := $(if $(filter 12.%,$(FOR_GPU)),$(FOR_GPU),13.0)
PREFIX := --prefix "$(CURDIR)/$(VENV)"
CONDA_ENV = $(CONDA) env $(if $(wildcard $(VENV)/conda-meta),update,create --yes) --quiet $(PREFIX) --file
CONDA_INSTALL = $(CONDA) install --yes --quiet $(PREFIX) --override-channels --channel conda-forge

ifeq ($(FOR_GPU),)
$(VENV)/.created: environment.yml
ifneq ($(CONDA),)
	$(CONDA_ENV) environment.yml
# Imported first, a wheel such as ONNX Runtime's would load the system's C++ library, which is too old for conda's packages.
	echo 'import ctypes; ctypes.CDLL("libstdc++.so.6")' > $(VENV)/lib/python3.12/site-packages/conda-libstdcxx.pth
else
	$(plain_venv)
endif
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml setup.py $(NATIVE_SOURCES)
	$(PYTHON) -m pip install --quiet -e ".[dev]"
	touch $@
else
$(VENV)/.created-cuda: environment-cuda.yml
	@test ! -e $(VENV)/.created || { echo "$(VENV) was made for the CPU. Remove it, or keep it with KCPNET_CUDA=0."; false; }
ifneq ($(CONDA),)
	$(CONDA_ENV) environment-cuda.yml
	CONDA_OVERRIDE_CUDA=$(FOR_GPU) $(CONDA_INSTALL) "cuda-nvcc>=12.0" "cuda-version<=$(TOOLKIT)"
	$(CONDA_INSTALL) --no-deps "detectron2=0.6=cpu_py312*_17"
else
	@PATH="$$PATH:$$CUDA_HOME/bin:/usr/local/cuda/bin" command -v nvcc || \
	  { echo "The CUDA backend needs nvcc. Install a CUDA toolkit up to $(FOR_GPU), or micromamba, which fetches one."; false; }
	$(plain_venv)
endif
	touch $@

# Detectron2 0.6 pins a 2021 beta of black, which it only formats configs with. pip would call that an error.
$(VENV)/.installed: $(VENV)/.created-cuda pyproject.toml setup.py $(NATIVE_SOURCES)
	KCPNET_CUDA=1 $(if $(CONDA),CUDA_HOME="$(CURDIR)/$(VENV)" $(CONDA) run $(PREFIX)) \
	  $(PYTHON) -m pip install --quiet --no-warn-conflicts -e ".[dev]"
	touch $@
endif

demo: env
	$(PYTHON) -m kcpnet demo $(DATA_FLAG)

test: env
# With cached bytecode, each subprocess of a test starts 0.6 s sooner.
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES) $(wildcard tests/native/*)

bench: env
	$(PYTHON) -m kcpnet bench $(DATA_FLAG)

gpu-check:
	$(GPU_PYTHON) tools/gpu_check.py $(DATA_FLAG)
