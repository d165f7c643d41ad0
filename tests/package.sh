#!/usr/bin/env bash
# Installs the last commit as users do, and runs it away from the checkout. With --wheel-only it
# skips the install from a git URL, which compiles the package a second time.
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

says() {
  local text
  text=$(cat)
  echo "$text"
  [[ $text == *"$1"* ]] || { echo "that should have said $1" >&2; return 1; }
}

origins=("file://$(echo "$work"/dist/*.whl)")
[ "${1-}" = --wheel-only ] || origins+=("git+file://localhost$root")
for origin in "${origins[@]}"; do
  echo "== $origin"
  python -m venv --clear env
  install() { env/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }
  install "ferrule[llm] @ $origin"
  for file in py.typed _core.pyi kernels/metal/abi.h; do
    test -f env/lib/python*/site-packages/ferrule/$file
  done
  export FERRULE_CACHE_DIR=$work/env/cache
  env/bin/python readme.py
  env/bin/ferrule selftest
  env/bin/ferrule generate "What is the capital of France?" --max-tokens 12 | says Paris
  echo '{"prompt": "What is the capital of Japan?"}' >prompts.jsonl
  env/bin/ferrule generate --prompts prompts.jsonl --max-tokens 12 | says Tokyo
  printf '%s\n' "My name is Ada." "What is my name?" | env/bin/ferrule chat --max-tokens 24 |
    tail -n 1 | says Ada

  install "ferrule[examples]"
  env/bin/python examples/binder_icb.py
  env/bin/python examples/stream_weights.py
  env/bin/python examples/generate.py "What is the capital of Italy?" --max-tokens 12 | says Rome
  env/bin/python examples/llama.py "The capital of Spain is" | says Madrid
  # PyTorch is too large to install twice, so it is borrowed, behind the environment's own packages.
  if borrowed=$(python -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null); then
    echo "$borrowed" >"$(echo env/lib/python*/site-packages)/borrowed.pth"
    env/bin/python examples/torch_layer.py
    env/bin/python -c 'import torch; print(torch.compile(torch.neg, backend="ferrule")(torch.ones(1)))' |
      says -1
  fi
done
