#!/usr/bin/env bash
# Runs a few tests, which touch every library, on the oldest versions that pyproject.toml allows.
# It downloads several GB, so CI leaves it out. It needs the kernels that `make` builds. Arguments replace the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

tests=(
  tests/clients/test_gateway.py
  'tests/kernels/test_parity.py::test_multiply[triton-float32-19-1-72]'
  tests/loading/test_formats.py::test_gguf
  tests/loading/test_hub.py
  'tests/lora/test_reading.py::test_variants_read_alike[tensorizer]'
  tests/scheduler/decoding/test_first_space.py
  tests/scheduler/services/test_key_file.py
  tests/scheduler/services/test_parsing.py
  tests/scheduler/text
  tests/server/test_access.py::test_metrics_status_and_logs
  tests/server/test_commands.py::test_generate
  tests/server/test_constraints.py::test_regexes_and_choices
  tests/server/test_generate.py::test_health_reflection_and_server_info
)
[ $# -eq 0 ] || tests=("$@")

"${PYTHON:-python3}" -m venv "$work/env"
"$work/env/bin/pip" install --quiet uv
export VIRTUAL_ENV="$work/env" PATH="$work/env/bin:$PATH" UV_CACHE_DIR="${UV_CACHE_DIR:-$work/cache}"
uv pip compile --quiet --no-header --no-annotate --resolution lowest-direct --only-binary :all: \
  --extra gateway --extra peft --extra tensorizer pyproject.toml | tee "$work/floors.txt"
uv pip install --quiet --requirement "$work/floors.txt" \
  compressed-tensors hypothesis jsonschema openai pydantic-settings pytest pytest-timeout
# As in the Makefile, torchvision is an oracle that the servers must not see.
torchvision=$(echo torchvision | uv pip compile --quiet --constraint "$work/floors.txt" - | grep '^torchvision==')
uv pip install --quiet --no-deps --target "$work/env/oracles" "$torchvision"

unset PYTHONDONTWRITEBYTECODE # Each server would compile torch again.
PYTHONPATH="$PWD/src" pytest "${tests[@]}"
