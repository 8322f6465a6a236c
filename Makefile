PYTHON ?= python3
# An environment builds the extension, so it is out of date when that is.
PROJECT = pyproject.toml setup.py $(wildcard src/stoker/kernels/c/*)
TORCH ?= torch==2.13.0

.PHONY: demo test test-core test-vision test-programs test-ray lint soak bench

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(value DATA),--data "$$DATA")

PYTEST = .venv/bin/pytest --numprocesses 2 --dist loadfile
# Nearly each of these tests starts an interpreter, which takes seconds.
PROGRAM_TESTS = tests/doctor tests/manual tests/pools/test_spawning.py tests/loader/test_ranks.py

VISION_TESTS = $(foreach x,torchvision vision_rules deferred_vision timm,tests/frameworks/test_$x.py)

test: .venv/ready .venv-vision/ready
	$(MAKE) --no-print-directory --jobs 2 --output-sync test-core lint test-vision

test-core: .venv/ready
	$(PYTEST) $(PROGRAM_TESTS:%=--ignore %)

test-vision: .venv-vision/ready
	.venv-vision/bin/pytest $(VISION_TESTS) tests/compiler/test_registry.py

test-programs: .venv/ready
	$(PYTEST) $(PROGRAM_TESTS)

test-ray: .venv-ray/ready
	.venv-ray/bin/pytest tests/ray_cluster

soak: .venv/ready
	.venv/bin/python tests/chaos.py 1000

.PHONY: test-windows test-like-macos test-kernels test-frameworks test-wheel test-python
.PHONY: test-free-threaded test-gpu-benchmark

test-kernels: .venv/ready
	tests/kernels/other_builds.sh .venv/bin/python

PLATFORM_TESTS = tests/system/test_contract.py tests/platforms

# Windows' own Python and torch, under Wine. MARKS= adds the slow tests.
MARKS ?= not slow
test-windows:
	tests/wine.sh install "$(TORCH)"
	tests/wine.sh python -m pytest -p no:cacheprovider -m "$(MARKS)" $(PLATFORM_TESTS)

LIKE_MACOS = PYTHONPATH="$(CURDIR)/tests/platforms/like_macos" .venv/bin/pytest
SOCKET_TESTS = loader/test_parity engine/test_dynamic engine/test_deep_queues transport/test_payloads
# torch's own loader runs out of descriptors in this one.
NO_ORACLE = "tests/transport/test_payloads.py::test_payload_equals_torchs[many]"

test-like-macos: .venv/ready
	$(LIKE_MACOS) -m "$(MARKS)" $(PLATFORM_TESTS)
	$(LIKE_MACOS) $(SOCKET_TESTS:%=tests/%.py) -k "not spawn and not forkserver" --deselect $(NO_ORACLE)

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest tests/frameworks $(VISION_TESTS:%=--ignore %)

test-wheel:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/installed.sh

test-free-threaded:
	tests/free_threaded.sh

test-gpu-benchmark: .venv/ready
	.venv/bin/python benchmarks/gpu.py --device cpu

# The core tests under another Python and torch, from conda-forge. By default, the oldest pair.
PYTHON_VERSION ?= 3.10
TORCH_VERSION ?= 2.6
LIBRARIES ?= $(if $(filter 2.6,$(TORCH_VERSION)),numpy=1.26 pandas=2.0 pillow=10.4,numpy pandas)
PAIR = .venv-python$(PYTHON_VERSION)-torch$(TORCH_VERSION)
CORE_TESTS = loader/parity pools/fork_server introspect/changes engine/dynamic engine/resume \
	fetch/thread_limits fetch/same_stream compiler/compiled compiler/rules compiler/frames \
	compiler/programs frameworks/vision_rules kernels/kernels compiler/deferred \
	compiler/deferred_pillow compiler/dirty_files frameworks/deferred_vision

test-python: $(PAIR)/ready
	$(PAIR)/bin/python -m pytest $(foreach x,$(CORE_TESTS),tests/$(dir $x)test_$(notdir $x).py)

$(PAIR)/ready: $(PROJECT)
	rm -rf $(PAIR)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(PAIR)" --channel conda-forge \
		python=$(PYTHON_VERSION) pytorch-cpu=$(TORCH_VERSION) $(LIBRARIES) torchvision pip
	$(PAIR)/bin/python -m pip install --quiet --editable ".[test]"
	$(PAIR)/bin/python -m compileall -q src
	touch $@

.venv-frameworks/ready: $(PROJECT)
	$(call environment,.venv-frameworks,$(PYTHON),test-frameworks)

# torchvision works only beside the torch that it was built for.
.venv-vision/ready .venv-frameworks/ready .venv-bench-vision/ready: override TORCH = torch==2.14.1
.venv-vision/ready: $(PROJECT)
	$(call environment,.venv-vision,$(PYTHON),test-vision)

# ultralytics asks for the OpenCV that needs a display.
.venv-bench-vision/ready: $(PROJECT)
	$(call environment,.venv-bench-vision,$(PYTHON),bench-vision)
	.venv-bench-vision/bin/pip install --quiet --no-deps ultralytics

bench: .venv/ready .venv-bench/ready .venv-bench-vision/ready .venv-ray/ready
	mkdir -p build
	.venv-bench/bin/python benchmarks/throughput.py --chart build/throughput.png
	.venv-bench-vision/bin/python benchmarks/gains.py
	.venv-bench-vision/bin/python benchmarks/volumes.py
	.venv-bench-vision/bin/python benchmarks/streams.py
	.venv-bench-vision/bin/python benchmarks/verdicts.py recipes
	.venv-bench-vision/bin/python benchmarks/compiled.py
	.venv-bench-vision/bin/python benchmarks/images.py
	.venv-bench-vision/bin/python tests/kernels/harness.py --time
	.venv-bench/bin/python benchmarks/waits.py
	tests/wine.sh install "$(TORCH)"
	tests/wine.sh python benchmarks/spawning.py
	tests/wine.sh python benchmarks/spawning.py --paths 20000
	.venv-bench/bin/python benchmarks/scale.py
	.venv-bench/bin/python benchmarks/verdicts.py
	.venv-bench/bin/python benchmarks/ranks.py --ranks 4 --samples 1024
	.venv/bin/python benchmarks/data_helpers.py
	.venv-ray/bin/python benchmarks/ray_cluster.py --rounds 3

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# $(call environment,FOLDER,PYTHON,EXTRA)
define environment
	$(2) -m venv $(1)
	$(1)/bin/pip install --quiet "$(TORCH)" --editable ".[$(3)]"
	$(1)/bin/python -m compileall -q src
	touch $(1)/ready
endef

.venv/ready: $(PROJECT)
	$(call environment,.venv,$(PYTHON),dev)

.venv-ray/ready: $(PROJECT)
	$(call environment,.venv-ray,$(PYTHON),test-ray)

.venv-bench/ready: $(PROJECT)
	$(call environment,.venv-bench,$(PYTHON),bench)

.venv-demo/ready: $(PROJECT)
	$(call environment,.venv-demo,$(PYTHON),demo)
