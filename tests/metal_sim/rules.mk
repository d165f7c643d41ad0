# `make test-metal`: the Metal backend over its stand-in. docs/metal.md says what that shows.
METAL_SIM_BUILD := $(abspath build/metal-sim)
METAL_SIM_PACKAGES := clang-19 llvm-19 libclang-rt-19-dev libblocksruntime-dev
# Not empty if the toolchain is here.
HAVE_METAL_SIM := $(shell test "$$(uname -sm)" = "Linux x86_64" && command -v llvm-cov-19 >/dev/null \
  && test -e "$$(clang++-19 --rtlib=compiler-rt -print-libgcc-file-name 2>/dev/null)" \
  && test -e /usr/include/Block.h && echo yes)

# A command with this prefix uses the stand-in as its default device.
ON_STAND_IN := METAL_SIM_BUILD=$(METAL_SIM_BUILD) FERRULE_DEVICE=metal \
  PYTHONPATH=$(abspath tests/metal_sim/site) LLVM_PROFILE_FILE=$(METAL_SIM_BUILD)/counts/%m.profraw
# With this too, the stand-in poses as a hosted runner: macOS 15 and a virtual GPU, so classic Metal.
AS_VIRTUAL_MAC := METAL_SIM=macos=1500,has_metal4=0,gpu_cores=0
PYTEST_ON_STAND_IN := $(ON_STAND_IN) $(PY) -m pytest -p stand_in --capture=sys -n 2
TORCH_ON_METAL := tests/torch_backend -k 'llama or bert or test_backend.py or generated or test_replays'

.PHONY: metal-sim test-metal

metal-sim: dev
	@test -n "$(HAVE_METAL_SIM)" || \
	  { echo "The Metal stand-in needs x86-64 Linux and: apt install $(METAL_SIM_PACKAGES)"; exit 1; }
	cmake -B $(METAL_SIM_BUILD) -G Ninja --log-level=WARNING \
	  -DCMAKE_CXX_COMPILER=clang++-19 -DPython_EXECUTABLE=$(abspath $(PY)) -DFERRULE_WERROR=ON \
	  -DFERRULE_METAL_SIM=ON -DMETAL_SIM_COVERAGE=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1
	cmake --build $(METAL_SIM_BUILD) --target _core metal_workload metal_violations

# Two wheels for macOS, which are only read: one carries Apple's metal-cpp, and the other is PyObjC.
$(METAL_SIM_BUILD)/apple: | build
	$(PY) -m pip download --quiet --no-deps --only-binary=:all: --platform macosx_26_0_arm64 \
	  --python-version 3.12 --dest $@.partial mlx-metal==0.32.5 pyobjc-framework-Metal==13.1
	mv $@.partial $@

# A broken rule aborts with its message on stderr, which pytest must not capture.
test-metal: metal-sim $(METAL_SIM_BUILD)/apple
	rm -rf $(METAL_SIM_BUILD)/counts
	FERRULE_METAL= $(PYTEST_ON_STAND_IN) --metal-path "Metal 4" tests/conformance tests/metal_sim
	FERRULE_METAL= $(AS_VIRTUAL_MAC) $(PYTEST_ON_STAND_IN) --metal-path "classic Metal" tests/conformance
	FERRULE_METAL= $(PYTEST_ON_STAND_IN) $(TORCH_ON_METAL) || test $$? = 5  # 5: torch is absent
	$(PY) tests/metal_sim/line_coverage.py $(METAL_SIM_BUILD) 90
