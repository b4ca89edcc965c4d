#!/usr/bin/env bash
# Writes the stubs in protos/. With --check, fails if the committed ones differ.
# The generator is old and has its own environment: its version is the lowest grpcio and protobuf that load the stubs.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=build/stub-tools
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.71.2 mypy-protobuf==3.6.0
fi
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
PATH="$PWD/$tools/bin:$PATH" python -m grpc_tools.protoc -Isrc src/lorakeet/protos/*.proto \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out"
for stub in "$out"/lorakeet/protos/*; do
  if [ "${1:-}" = --check ]; then
    diff -u "protos/$(basename "$stub")" "$stub" || { echo "The stubs are stale: run make stubs." >&2; exit 1; }
  else
    cp "$stub" protos/
  fi
done
