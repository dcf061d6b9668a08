# Each target sets up all that it needs; scripts/setup.sh says what that is.
BIN := .venv/bin
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/wgvk/tools
SETUP := scripts/setup.sh "$(TOOLS)"
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
SMALL := $(PYTEST) -m "not slow" --smallest --adapter-class discrete --validate
SWIFTSHADER := VK_DRIVER_FILES=$(TOOLS)/swiftshader/vk_swiftshader_icd.json
MESA := VK_DRIVER_FILES=$(TOOLS)/mesa/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
AMD := $(BIN)/python -m benchmarks.amd_spills $(TOOLS)/radv
TORCH_FREE := tests/cli tests/gpu tests/graph tests/layout tests/model/test_saving.py \
	tests/safety/test_processes.py tests/test_accuracy.py
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: demo test quick small swiftshader mesa amd windows lint test-setup

demo: ## Classify a photo with ResNet-50. PHOTO=path picks your own.
	@$(SETUP) demo
	@$(BIN)/python docs/examples/classify.py $${PHOTO:+"$$PHOTO"}

test: lint ## The linters and all tests, and a share of `small`, `swiftshader` and `amd`.
	@$(SETUP) swiftshader radv
	$(SMALL) tests/gpu tests/tensor tests/graph tests/ops
	$(SWIFTSHADER) $(PYTEST) -m "not slow" tests/tensor tests/ops/test_math.py
	$(AMD) minilm resnet50
	$(PYTEST)

quick: test-setup ## The tests that need no whole model. Here and below, TESTS=... picks some.
	$(PYTEST) -m "not slow" $(TESTS)

small: test-setup ## The quick tests as on the smallest GPU, under Khronos' validation layer.
	$(SMALL) $(TESTS)

swiftshader: test-setup ## The quick tests on another driver, which has no fp16, int64 or float64.
	@$(SETUP) swiftshader
	$(SWIFTSHADER) $(PYTEST) -m "not slow" $(TESTS)

mesa: test-setup ## All tests on a current lavapipe.
	@$(SETUP) mesa
	$(MESA) $(PYTEST) $(TESTS)

windows: test-setup ## The tests that need no torch, with Windows' Python and wgpu under Wine.
	@$(SETUP) windows
	scripts/wine_python.sh "$(TOOLS)" -m pytest -q -p no:cacheprovider $(or $(TESTS),$(TORCH_FREE))

amd: test-setup ## Compiles the benchmarks' kernels for four AMD families, and fails on a spill.
	@$(SETUP) radv
	$(AMD)

lint: test-setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-setup:
	@$(SETUP) test
