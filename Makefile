# `make demo` and `make test` set up all that they need in .venv/, ROS included. Neither needs a ROS install.
PYTHON ?= python3
TORCH := torch==2.13.0
VENV := $(CURDIR)/.venv
BIN := .venv/bin
SITE_PACKAGES = $(shell $(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# The wheels are a separate ROS installation, which must not be mixed with a sourced one.
unexport AMENT_PREFIX_PATH CMAKE_PREFIX_PATH PYTHONPATH ROS_DISTRO RMW_IMPLEMENTATION
# The tests start many processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export LD_LIBRARY_PATH := $(shell printf %s "$$LD_LIBRARY_PATH" | tr : '\n' | grep -v ^/opt/ros/ | paste -sd:)

.PHONY: demo test test-integration test-unit test-trainer gpu-check lint setup lock

demo: setup
	$(BIN)/insitu demo

# The three suites run side by side. The integration tests follow a camera in real time, so they have priority.
ifneq ($(filter test,$(MAKECMDGOALS)),)
MAKEFLAGS += --jobs=4 --output-sync=target
endif
test: test-integration test-unit test-trainer

test-integration: setup .venv/.test-tools
	$(BIN)/pytest -m integration

test-unit: setup .venv/.test-tools
	nice $(BIN)/pytest -m "not integration"

test-trainer:
	nice $(MAKE) -C trainer check

# Installs and downloads nothing, and needs no ROS. BACKBONE is a directory with DINOv2-small's model.safetensors, for
# a machine that has not cached it.
gpu-check:
	PYTHONPATH="$(CURDIR)" $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py --backbone "$(BACKBONE)"

lint: setup .venv/.test-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.interfaces

.venv/.libraries: requirements/demo.lock
	@echo "Installing the Python libraries and ROS 2 into .venv/"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --require-hashes --no-deps -r requirements/demo.lock
	$(INSTALL) $(TORCH)
	@touch $@

.venv/.test-tools: requirements/test.lock .venv/.libraries
	$(INSTALL) --require-hashes --no-deps -r requirements/test.lock
	@touch $@

# The generated modules get their own directory, which a .pth file puts on the path after the checkout.
.venv/.interfaces: export PATH := $(VENV)/bin:$(PATH)
.venv/.interfaces: .venv/.libraries CMakeLists.txt package.xml $(wildcard cmake/* msg/* srv/* action/* launch/*.py config/*)
	@echo "Generating the ROS interfaces, which takes about a minute"
	@export AMENT_PREFIX_PATH="$(VENV)" VIRTUAL_ENV="$(VENV)"; { \
		cmake -S . -B .venv/build -G Ninja -DBUILD_TESTING=OFF -DAMENT_CMAKE_SYMLINK_INSTALL=ON \
			-DCMAKE_PREFIX_PATH="$(VENV)" -DCMAKE_INSTALL_PREFIX="$(VENV)" -DPYTHON_INSTALL_DIR=lib/interfaces \
			-DCMAKE_PROJECT_INCLUDE="$(CURDIR)/cmake/ros_wheels.cmake" \
		&& cmake --build .venv/build --target install; \
	} > .venv/build.log 2>&1 || { tail -n 40 .venv/build.log; exit 1; }
	@printf '%s\n' "$(CURDIR)" "$(VENV)/lib/interfaces" > "$(SITE_PACKAGES)/insitu_ros.pth"
	@touch $@

# After a change to requirements.txt or requirements/*.in; it needs uv. Versions stay as they are where they can.
lock:
	cd requirements && echo $(TORCH) | uv pip compile --config-file uv.toml --quiet demo.in - -o demo.lock
	cd requirements && uv pip compile --config-file uv.toml --quiet test.in -o test.lock
