PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/installed
INSTALLED_EXTRAS := $(shell cat $(STAMP) 2>/dev/null)
# `make install EXTRAS=cuda` selects the CUDA build of torch. The choice persists until `make install EXTRAS=`.
EXTRAS ?= $(INSTALLED_EXTRAS)
# uv writes no bytecode files, and without them each service's process would compile torch's modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint protos components install

demo: $(STAMP)
	$(BIN)/semlink demo

# .ci/run installs the programs that some tests need into .venv/tools.
test: $(STAMP)
	PATH="$$PATH:$$PWD/.venv/tools/bin" OMP_NUM_THREADS=1 \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(STAMP)
	$(BIN)/uv lock --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(STAMP)
	$(BIN)/python protos/generate.py

# Builds the shipped components for the shipped model. DATA holds the data sets of docs/training.md.
components: $(STAMP)
	$(BIN)/semlink smc build classes-60 --data "$(DATA)/cifar100" --split 'train[:30000]' --classes 0 60 \
		--steps 1500 --out semlink/weights/classes-60.smc
	$(BIN)/semlink smc build classes-100 --data "$(DATA)/cifar100" --split 'train[:30000]' --classes 0 100 \
		--steps 2500 --split-at 0 --rank 11 --beta 0 --out semlink/weights/classes-100.smc
	$(BIN)/semlink smc build detection --data "$(DATA)/pennfudan" --steps 1000 --beta 0 --out semlink/weights/detection.smc
	$(BIN)/semlink smc build scene-dusk --data "$(DATA)/camvid-dusk" --reads scene --steps 200 --out semlink/weights/scene-dusk.smc

install: $(STAMP)

ifneq ($(EXTRAS),$(INSTALLED_EXTRAS))
.PHONY: $(STAMP)
endif
$(STAMP): pyproject.toml uv.lock .python-version scripts/install.py
	$(PYTHON) scripts/install.py --extras dev $(EXTRAS)
	@echo $(EXTRAS) > $@
