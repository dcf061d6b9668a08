# `make demo` and `make test` set up all that they need; scripts/setup.sh says what that is.
BIN := .venv/bin
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/wgvk/tools
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
SMALL := $(PYTEST) -m "not slow" --smallest --adapter-class discrete --validate
SWIFTSHADER := VK_DRIVER_FILES=$(TOOLS)/swiftshader/vk_swiftshader_icd.json
AMD := $(BIN)/python -m benchmarks.amd_spills
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: demo test quick small swiftshader amd lint test-setup

demo: ## Classify a photo with ResNet-50. PHOTO=path picks your own.
	@scripts/setup.sh demo
	@$(BIN)/python docs/examples/classify.py $${PHOTO:+"$$PHOTO"}

test: lint ## The linters and all tests, and a share of `small`, `swiftshader` and `amd`.
	$(SMALL) tests/gpu tests/tensor tests/graph
	$(SWIFTSHADER) $(PYTEST) -m "not slow" tests/tensor tests/ops/test_math.py
	$(AMD) minilm resnet50 --families polaris10 renoir navi21
	$(PYTEST)

quick: test-setup ## The tests that need no whole model.
	$(PYTEST) -m "not slow"

small: test-setup ## The quick tests as on the smallest GPU, under Khronos' validation layer.
	$(SMALL)

swiftshader: test-setup ## The quick tests on another driver, which has no fp16, int64 or float64.
	$(SWIFTSHADER) $(PYTEST) -m "not slow"

amd: test-setup ## Compiles the benchmarks' kernels for four AMD families, and fails on a spill.
	$(AMD)

lint: test-setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-setup:
	@scripts/setup.sh test "$(TOOLS)"
