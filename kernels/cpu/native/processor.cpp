// Finds out which instruction sets the processor has.
#include "arguments.h"

#if defined(__x86_64__)

int suits_processor(Build build) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  switch (build) {
    case AVX2:
      return avx2;
    case AVX_VNNI:
      return avx2 && __builtin_cpu_supports("avxvnni");
    case AVX512:
      return avx512;
    case AVX512_VNNI:
      return avx512_vnni;
    case AVX512_BF16:
      return avx512_vnni && __builtin_cpu_supports("avx512bf16");
    default:
      return build == PORTABLE;
  }
}

#else

int suits_processor(Build build) { return build == PORTABLE; }

#endif
