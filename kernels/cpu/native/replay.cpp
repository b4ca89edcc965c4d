// Entry points that are not kernels.
#include "calls.h"

struct Recorded {
  void (*kernel)(const void*);
  const void* call;
};

// A whole forward pass in one call from Python.
EXPORT void replay(const Recorded* tape, int64_t length) {
  for (int64_t i = 0; i < length; i++) tape[i].kernel(tape[i].call);
}

// 2 for AVX-512, 1 for AVX2, else 0. Only the portable build is asked.
EXPORT int vector_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") ? 2 : 1;
#else
  return 0;
#endif
}
