name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Hosted Macs may have no Metal 4 device, and without one most kernels are never generated. So the
  # suite runs over the stand-in, which keeps each MSL source that it is given.
  stand-in:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y clang-19 llvm-19 libclang-rt-19-dev libblocksruntime-dev
      - run: make test-metal
      - uses: actions/upload-artifact@v4
        with:
          name: msl
          path: build/metal-sim/**/kernels/*.metal
          if-no-files-found: error

  apple-compiler:
    needs: stand-in
    runs-on: macos-26
    timeout-minutes: 45
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: msl
      # The download can claim success without a compiler, so run the compiler to be sure.
      - run: xcrun metal --version || { xcodebuild -downloadComponent MetalToolchain && xcrun metal --version; }
      - name: Check that both lowerings of tiles are among the kernels
        run: grep -rq 'define FR_TENSOR_OPS 0' . && grep -rq 'define FR_TENSOR_OPS 1' .
      - name: Compile every kernel
        run: >-
          find . -name '*.metal' -print0 |
          xargs -0 -P 4 -I {} xcrun metal -std=metal4.0 -w -fmetal-math-mode=safe -c {} -o {}.air

  wheel:
    runs-on: macos-26
    timeout-minutes: 45
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build and install the wheel
        run: |
          python -m pip wheel --no-deps --wheel-dir dist .
          python -m pip install dist/*.whl pytest hypothesis gguf
          python -m ferrule info
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
      - name: Test the CPU backend
        run: |
          python -m ferrule selftest --device cpu
          FERRULE_DEVICE=cpu python -m pytest tests/conformance
      - name: Look for Metal 4
        id: gpu
        run: python -c "import ferrule; print(f'metal={ferrule.devices()[0].available}')" >> "$GITHUB_OUTPUT"
      - name: Test the Metal backend under Apple's validation layer
        if: steps.gpu.outputs.metal == 'True'
        env:
          FERRULE_DEVICE: metal
          MTL_DEBUG_LAYER: "1"
        run: |
          python -m pytest tests/conformance
          python -m ferrule selftest
      - name: Say that Metal was not run
        if: steps.gpu.outputs.metal != 'True'
        run: echo "::warning::This runner has no Metal 4, so the Metal backend was built but not run."
