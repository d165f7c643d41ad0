name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      sdk:
        description: The major version of the macOS SDK on the self-hosted Mac, 26 or later
        default: "26"

permissions:
  contents: read

defaults:
  run:
    shell: bash # which, when named, has pipefail

jobs:
  # A hosted Mac's GPU is "Apple Paravirtual device", which has no Metal 4. FERRULE_METAL is unset,
  # so with the 26 SDK this also tests that ferrule falls back to classic Metal by itself.
  hosted:
    name: Classic Metal, SDK ${{ matrix.sdk }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # This image has Xcode 26 too.
          - { runner: macos-15, sdk: "15", xcode: Xcode_16.4 }
          - { runner: macos-26, sdk: "26", xcode: Xcode }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      DEVELOPER_DIR: /Applications/${{ matrix.xcode }}.app/Contents/Developer
      # PyTorch's own limit on memory is reported to refuse every allocation on a virtual GPU.
      PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build and install the wheel
        id: install
        run: .ci/mac install ${{ matrix.sdk }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-sdk-${{ matrix.sdk }}
          path: dist/*.whl
          if-no-files-found: error
      - name: Check that classic Metal opens, and test it
        run: .ci/mac test classic
      - name: Test the CPU backend
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: .ci/mac test-cpu

  # Started only by hand, since a pull request's code must not run on someone's own machine. The Mac
  # needs macOS 26, Xcode's tools, and a python3 of 3.11 or later.
  self-hosted:
    name: Both paths, on a Mac with Metal 4
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, macOS, ARM64]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - name: Build and install the wheel
        id: install
        env:
          SDK: ${{ inputs.sdk }}
        run: .ci/mac install "$SDK"
      - name: Check that ferrule chooses Metal 4 by itself
        run: .ci/mac expect 4
      # A failure above or below still leaves the later steps to run.
      - name: Test Metal 4 under Apple's validation layer
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: FERRULE_METAL=4 MTL_DEBUG_LAYER=1 .ci/mac test 4
      - name: Test classic Metal under Apple's validation layer
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: FERRULE_METAL=classic MTL_DEBUG_LAYER=1 .ci/mac test classic
      - name: Test the CPU backend
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: .ci/mac test-cpu
      - name: Time Metal 4 against MLX
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: FERRULE_METAL=4 .ci/mac bench | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Time classic Metal against MLX
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: FERRULE_METAL=classic .ci/mac bench | tee -a "$GITHUB_STEP_SUMMARY"

  # A hosted Mac never generates the kernels of Metal 4. So the suite also runs over the stand-in,
  # which keeps each MSL source that it is given, named by its language version.
  stand-in:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y clang-19 llvm-19 libclang-rt-19-dev libblocksruntime-dev
      - name: Install MLX, without which the benchmark's tests skip
        run: make dev && .venv/bin/python -m pip install --quiet 'mlx[cpu]>=0.32.5' 'mlx-lm>=0.32.2'
      - run: make test-metal
      - uses: actions/upload-artifact@v4
        with:
          name: msl
          path: build/metal-sim/**/kernels/*.metal
          if-no-files-found: error

  apple-compiler:
    name: Apple's compiler, ${{ matrix.language }}
    needs: stand-in
    strategy:
      fail-fast: false
      matrix:
        include:
          # The values of FR_TENSOR_OPS, which tell the lowerings of tiles apart.
          - { language: metal4.0, tensor-ops: "0 1" }
          - { language: metal3.1, tensor-ops: "0" }
    runs-on: macos-26
    timeout-minutes: 90
    env:
      STD: ${{ matrix.language }}
      TENSOR_OPS: ${{ matrix.tensor-ops }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: msl
      # The download can claim success without a compiler, so run the compiler to be sure.
      - run: xcrun metal --version || { xcodebuild -downloadComponent MetalToolchain && xcrun metal --version; }
      - name: Check that the kernels have just the lowerings of tiles that this language has
        run: |
          found=$(grep -rhoE --include="*.$STD.metal" 'define FR_TENSOR_OPS [01]' . | cut -d ' ' -f 3 | sort -u | xargs)
          echo "FR_TENSOR_OPS is: $found"
          test "$found" = "$TENSOR_OPS"
      - name: Compile every kernel
        run: >-
          find . -name "*.$STD.metal" -print0 |
          xargs -0 -P 4 -I {} xcrun metal -std="$STD" -w -fmetal-math-mode=safe -c {} -o {}.air
