#!/usr/bin/env bash
# Builds the wheel from the source archive, and runs its demo outside the checkout, on .venv's dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m build --outdir "$work/dist" > "$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
.venv/bin/python -m venv "$work/env"
"$work/env/bin/pip" install --quiet --no-deps "$work"/dist/*.whl
site='import sysconfig; print(sysconfig.get_path("purelib"))'
# A folder named in a .pth file is not searched for more of them, so the editable install stays out of sight.
.venv/bin/python -c "$site" > "$("$work/env/bin/python" -c "$site")/dependencies.pth"
cd "$work"
env/bin/lorakeet demo | tee demo.txt
for expected in 'Arr, matey' '{"topic"' 'BREAKING NEWS' 'which returns 7006652' 'tokens/s'; do
  grep -qF "$expected" demo.txt || { echo "The demo's output lacks: $expected" >&2; exit 1; }
done
if grep -qi 'reference kernels' demo.txt; then
  echo "The wheel has no native kernels." >&2
  exit 1
fi
