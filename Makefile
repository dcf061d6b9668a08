# `make demo` and `make test` set up all that they need; scripts/setup.sh says what that is.
BIN := .venv/bin
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/wgvk/tools
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
SMALL := $(PYTEST) -m "not slow" --smallest --adapter-class discrete --validate
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: demo test quick small lint test-setup

demo: ## Classify a photo with ResNet-50. PHOTO=path picks your own.
	@scripts/setup.sh demo
	@$(BIN)/python docs/examples/classify.py $${PHOTO:+"$$PHOTO"}

test: lint ## The linters and all tests; those of the lowest layers also as `small` runs them.
	$(SMALL) tests/gpu tests/tensor tests/graph
	$(PYTEST)

quick: test-setup ## The tests that need no whole model.
	$(PYTEST) -m "not slow"

small: test-setup ## The quick tests as on the smallest GPU, under Khronos' validation layer.
	$(SMALL)

lint: test-setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-setup:
	@scripts/setup.sh test "$(TOOLS)"
