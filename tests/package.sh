#!/usr/bin/env bash
# Installs the last commit as users do, and runs it away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" source
python -m build --outdir dist source >build.log  # the sdist, and then the wheel from that
cp -r source/examples examples
sed -n '/^```python/,/^```/{/^```/!p}' source/README.md >readme.py
rm -rf source

for origin in "file://$(echo "$work"/dist/*.whl)" "git+file://localhost$root"; do
  echo "== $origin"
  python -m venv --clear env
  env/bin/python -m pip install --quiet --disable-pip-version-check "ferrule[examples] @ $origin"
  for file in py.typed _core.pyi kernels/metal/abi.h; do
    test -f env/lib/python*/site-packages/ferrule/$file
  done
  export FERRULE_CACHE_DIR=$work/env/cache
  env/bin/python readme.py
  env/bin/python -m ferrule selftest
  env/bin/python examples/binder_icb.py
  env/bin/python examples/stream_weights.py
  env/bin/python examples/generate.py "Name a colour." --max-tokens 12
  # PyTorch is too large to install twice, so it is borrowed, behind the environment's own packages.
  if borrowed=$(python -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null); then
    echo "$borrowed" >"$(echo env/lib/python*/site-packages)/borrowed.pth"
    env/bin/python examples/torch_layer.py
  fi
done
