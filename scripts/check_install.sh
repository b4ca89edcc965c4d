#!/usr/bin/env bash
# Installs the last commit as users do, into a new environment outside the checkout: from a git URL, with each extra
# alone, and from a wheel. It downloads torch, so CI leaves it out.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH" PIP_CONSTRAINT="$checkout/constraints.txt" PIP_QUIET=1

run_demo() {
  lorakeet demo | tee demo.txt
  grep -qF 'which returns 7006652' demo.txt
  if grep -q 'reference kernels' demo.txt; then
    echo "The install has no native kernels." >&2
    exit 1
  fi
}

installed() {
  PIP_QUIET=0 pip list --format freeze | cut -d = -f 1 | sort
}

# The code that needs an extra must fail to import without it, and import with it alone.
check_extra() {
  local extra=$1 code=$2
  if python -c "$code" 2> /dev/null; then
    echo "The extra $extra is there before it is installed." >&2
    exit 1
  fi
  pip install "lorakeet[$extra]"
  python -c "$code"
  installed | comm -13 bare.txt - | xargs pip uninstall --yes
  echo "The extra $extra installs alone."
}

pip install "git+file://$checkout"
installed > bare.txt
run_demo

check_extra gateway 'import lorakeet.clients.gateway.app, lorakeet.clients.batch_files.runner'
check_extra fleet 'import lorakeet.scheduler.adapters.shared.opening, lorakeet.scheduler.adapters.shared.transfer'
check_extra peft 'import peft, lorakeet.cli.peft_oracle'
check_extra tensorizer 'from tensorizer import TensorDeserializer'
check_extra bench 'import matplotlib.pyplot, peft'

pip wheel --no-deps --wheel-dir dist "git+file://$checkout"
pip uninstall --yes lorakeet
pip install dist/*.whl
run_demo
