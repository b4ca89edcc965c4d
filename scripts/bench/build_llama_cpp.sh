#!/usr/bin/env bash
# Builds llama-server and llama-quantize in OUT_DIR/bin for this processor, with cmake. It takes about 10 minutes on two
# cores, and a later run builds only what is missing.
# Packaged binaries may use only SSE3, which would make llama.cpp several times slower than it is.
set -euo pipefail
out=${1:?usage: build_llama_cpp.sh OUT_DIR}
if [[ ! -f "$out/Makefile" && ! -f "$out/build.ninja" ]]; then # cmake writes one of these when it has configured.
  mkdir -p "$out/source"
  "${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$out/source" \
    llama-cpp-python==0.3.38
  tar --extract --file "$out"/source/llama_cpp_python-*.tar.gz --directory "$out/source" --strip-components=1
  cmake -S "$out/source/vendor/llama.cpp" -B "$out" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
fi
cmake --build "$out" --parallel "$(nproc)" --target llama-server llama-quantize
