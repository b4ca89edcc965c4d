// Finds out which instruction sets the processor has.
#include "arguments.h"

Build fastest_build() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? AVX512 : AVX2;
  }
#endif
  return PORTABLE;
}
