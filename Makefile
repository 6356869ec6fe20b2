# Each target makes the environment that it needs. Nothing is installed outside this folder.

PYTHON ?= python3
VENV := .venv
TOOLS := build/tools
JOBS := $(shell getconf _NPROCESSORS_ONLN)

SOURCES := CMakeLists.txt pyproject.toml \
  $(shell find cmake include python src -type f -not -name '*.pyc' -not -name '*.so')
PROGRAMS := $(wildcard examples/cpp/*.cpp examples/cpp/*.h tests/*/*.cpp)
NATIVE := $(filter %.cpp %.h %.cuh,$(SOURCES))
CMAKE := PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" cmake
AS_MODULE := -fmodules -fno-implicit-module-maps -fmodule-map-file=precompiled.modulemap \
  -fmodules-cache-path=modules
# The tests of the C++ API use the build's CMake if the machine has none.
PYTEST := PATH="$$PATH:$(CURDIR)/$(TOOLS)/bin" $(VENV)/bin/python -m pytest \
  -n auto --maxprocesses 12 --dist loadgroup
UNPACKED := build/triton.done build/nvrtc-oldest.done build/nvrtc-newest.done
TESTED := $(VENV)/cupola.done $(VENV)/test.done build/planted.done $(UNPACKED)

# Packages are installed without bytecode, which takes long. What is imported must keep its own.
unexport PYTHONDONTWRITEBYTECODE

# Prints a list from pyproject.toml, one requirement a line.
requirements = $(PYTHON) -c 'import tomllib; \
  toml = tomllib.load(open("pyproject.toml", "rb")); project = toml["project"]; \
  print(*$(1), sep="\n")'

.PHONY: demo wheel test test-gpu sanitize races fuzz benchmark pages soak opinfo operator-page zoo \
  lint lint-python lint-native format clean same-python

demo: $(VENV)/cupola.done $(VENV)/demo.done  ## ARGS="photo.jpg --weights FILE --quantize int8"
	$(VENV)/bin/python examples/classify.py $(ARGS)

# auditwheel fails if the wheel needs more of a system than the manylinux tag that it gives it.
wheel: same-python build/wheel.done $(TOOLS)/audit.done
	@rm -f dist/cupola-*.whl
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

same-python: $(TOOLS)/base.done
ifneq ($(origin PYTHON),file)
	@[ "$$($(PYTHON) -V | cut -d. -f1,2)" = "$$($(TOOLS)/bin/python -V | cut -d. -f1,2)" ] || \
	  { echo "This checkout builds for $$($(TOOLS)/bin/python -V): run make clean first."; exit 1; }
endif

test: $(TESTED)
	$(PYTEST) $(ARGS)

test-gpu: $(TESTED)
	$(VENV)/bin/python -c 'import torch; torch.cuda.init()'
	$(PYTEST) -m gpu $(ARGS)

sanitize: $(VENV)/cupola.done $(VENV)/test.done build/planted.done
	PYTHON=$(VENV)/bin/python tests/sanitize.sh $(ARGS)

races: $(VENV)/cupola.done
	$(CMAKE) --build build/cmake --target races
	CUPOLA_CPU_BASELINE=1 TSAN_OPTIONS=halt_on_error=1 build/cmake/races tests/engines/format?_cpu.cupola

fuzz: $(VENV)/cupola.done  ## ARGS="-seed=0 -runs=-1 -max_total_time=3600"
	$(CMAKE) -S tests/fuzz -B build/fuzz -G Ninja -C build/cmake/fuzz_settings.cmake --log-level=ERROR
	$(CMAKE) --build build/fuzz
	@rm -rf build/fuzz/corpus && mkdir build/fuzz/corpus && cp tests/engines/*.cupola build/fuzz/corpus
	cd build/fuzz && ASAN_OPTIONS=malloc_context_size=0 ./loader corpus \
	  -seed=1 -runs=300 -max_len=1000000 -timeout=30 -verbosity=0 -print_funcs=0 $(ARGS)

soak: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

benchmark: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks $(ARGS)

pages: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks.pages

opinfo: $(VENV)/cupola.done $(VENV)/test.done  ## ARGS="--device cuda"
	cd tests && ../$(VENV)/bin/python -m support.opinfo $(ARGS)

operator-page: $(VENV)/cupola.done $(VENV)/test.done
	cd tests && ../$(VENV)/bin/python -m support.operator_page

zoo: $(VENV)/cupola.done $(VENV)/test.done
	$(VENV)/bin/python -m benchmarks.zoo $(ARGS)

lint: lint-python lint-native

lint-python: $(VENV)/cupola.done $(VENV)/test.done $(VENV)/lint.done
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

lint-native: $(VENV)/cupola.done $(VENV)/lint.done
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE) $(PROGRAMS)
	@# clang-tidy cannot read the C++ compiler's precompiled header, so it makes a module of it.
	sed -E 's| -Winvalid-pch -include ([^ ]+)| $(AS_MODULE) -include \1|' \
	  build/cmake/compile_commands.json > build/compile_commands.json
	@echo $(filter %.cpp,$(NATIVE)) | xargs -n 4 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build

format: $(VENV)/lint.done
	@$(VENV)/bin/clang-format -i $(NATIVE) $(PROGRAMS)
	$(VENV)/bin/ruff format .

clean:
	rm -rf build $(VENV) tests/planted/*.so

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

$(TOOLS)/audit.done: | $(TOOLS)/tools.done
	$(TOOLS)/bin/pip install --quiet --no-compile auditwheel patchelf
	@touch $@

build/wheel.done: $(SOURCES) $(TOOLS)/tools.done
	@echo "Building Cupola. The first time, this takes some minutes."
	@rm -rf build/wheel
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(TOOLS)/bin/pip wheel \
	  --quiet --no-deps --no-build-isolation --config-settings build-dir=build/cmake -w build/wheel .
	@touch $@

build/planted.done: build/wheel.done tests/planted/planted.cpp
	$(CMAKE) --build build/cmake --target planted
	@touch $@

# The tests need programs and libraries from these wheels, but not what the wheels would install
# beside them, such as NumPy 1, and PyTorch has an NVRTC of its own. So
# each is unpacked into a folder of its own.
$(UNPACKED): build/%.done: pyproject.toml | $(VENV)/base.done
	@rm -rf build/$* && mkdir -p build
	@$(call requirements,toml["dependency-groups"]["$*"]) > $@.txt
	$(VENV)/bin/pip install --quiet --no-compile --no-deps --target build/$* -r $@.txt
	@mv $@.txt $@

$(VENV)/cupola.done: build/wheel.done | $(VENV)/base.done
	$(VENV)/bin/pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
	@touch $@
