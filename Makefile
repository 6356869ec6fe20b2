# Each target makes the environment that it needs. Nothing is installed outside this folder.

PYTHON ?= python3
VENV := .venv
TOOLS := build/tools
JOBS := $(shell getconf _NPROCESSORS_ONLN)

SOURCES := CMakeLists.txt pyproject.toml \
  $(shell find cmake include python src -type f -not -name '*.pyc' -not -name '*.so')
NATIVE := $(filter %.cpp %.h %.cuh,$(SOURCES))

# Prints a list from pyproject.toml, one requirement a line.
requirements = $(PYTHON) -c 'import tomllib; \
  toml = tomllib.load(open("pyproject.toml", "rb")); project = toml["project"]; \
  print(*$(1), sep="\n")'

.PHONY: demo test test-gpu sanitize benchmark opinfo zoo lint format clean

demo: $(VENV)/cupola.done $(VENV)/demo.done  ## ARGS="photo.jpg --weights FILE"
	$(VENV)/bin/python examples/classify.py $(ARGS)

test: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12 $(ARGS)

test-gpu: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -c 'import torch; torch.cuda.init()'
	$(VENV)/bin/python -m pytest -m gpu -n auto --maxprocesses 12 $(ARGS)

sanitize: $(VENV)/cupola.done $(VENV)/test.done
	PYTHON=$(VENV)/bin/python tests/sanitize.sh $(ARGS)

benchmark: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks $(ARGS)

opinfo: $(VENV)/cupola.done $(VENV)/test.done  ## ARGS="--device cuda"
	$(VENV)/bin/python tests/opinfo.py $(ARGS)

zoo: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks.zoo $(ARGS)

lint: $(VENV)/cupola.done $(VENV)/test.done $(VENV)/lint.done
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	@# The precompiled header is the C++ compiler's, and clang-tidy cannot read it.
	sed -E 's/ -Winvalid-pch -include [^ ]+//' build/cmake/compile_commands.json > build/compile_commands.json
	@echo $(filter %.cpp,$(NATIVE)) | xargs -n 4 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build

format: $(VENV)/lint.done
	@$(VENV)/bin/clang-format -i $(NATIVE)
	$(VENV)/bin/ruff format .

clean:
	rm -rf build $(VENV)

$(VENV)/base.done $(TOOLS)/base.done:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "Cupola needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	@touch $@

$(VENV)/demo.done $(VENV)/test.done $(VENV)/lint.done: $(VENV)/%.done: pyproject.toml | $(VENV)/base.done
	@$(call requirements,project["dependencies"] + project["optional-dependencies"]["$*"]) > $@.txt
	$(VENV)/bin/pip install --quiet --no-compile -r $@.txt
	@mv $@.txt $@

# The build has an environment of its own, as pip would give it, but one that lasts: so a rebuild
# is incremental.
$(TOOLS)/tools.done: pyproject.toml | $(TOOLS)/base.done
	@$(call requirements,toml["build-system"]["requires"] + ["cmake"] + ["ninja"]) > $@.txt
	$(TOOLS)/bin/pip install --quiet --no-compile -r $@.txt
	@mv $@.txt $@

$(VENV)/cupola.done: $(SOURCES) $(TOOLS)/tools.done | $(VENV)/base.done
	@echo "Building Cupola. The first time, this takes some minutes."
	@rm -rf build/wheel
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(TOOLS)/bin/pip wheel \
	  --quiet --no-deps --no-build-isolation --config-settings build-dir=build/cmake -w build/wheel .
	$(VENV)/bin/pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
	@touch $@
