# `make demo` and `make test` set up all that they need; scripts/setup.sh says what that is.
BIN := .venv/bin
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/wgvk/tools
export PATH := $(TOOLS)/bin:$(PATH)

.PHONY: demo test quick lint test-setup

demo: ## Classify a photo with ResNet-50. PHOTO=path picks your own.
	@scripts/setup.sh demo
	@$(BIN)/python docs/examples/classify.py $${PHOTO:+"$$PHOTO"}

test: lint ## The linters and all tests.
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

quick: test-setup ## The tests that need no whole model.
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

lint: test-setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-setup:
	@scripts/setup.sh test "$(TOOLS)"
