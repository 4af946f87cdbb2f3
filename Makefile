VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
READY := $(VENV)/.ready
export PATH := $(BIN):$(PATH)
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2

.PHONY: env demo demo-joint docs lint test validate lowest benchmark

env: $(READY)

$(READY): environment.yml pyproject.toml
	scripts/make_env.sh $(VENV)
	touch $@

demo: env
	"$(BIN)/clustercal" demo

demo-joint: env
	"$(BIN)/clustercal" demo --joint

docs: env
	"$(BIN)/mkdocs" build --strict

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-logo

test: lint docs
	$(PYTEST)

validate: env
	$(PYTEST) -m validation --dist loadfile --verbose
	$(MAKE) lowest

lowest: env
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 scripts/test_lowest.sh --numprocesses 2

benchmark: env
	"$(BIN)/python" benchmarks/commands.py
	"$(BIN)/python" benchmarks/likelihood.py
	"$(BIN)/python" benchmarks/pair_counts.py --quick
	"$(BIN)/python" benchmarks/shear.py small
	"$(BIN)/python" benchmarks/surrogate.py
	"$(BIN)/python" benchmarks/forecast.py
