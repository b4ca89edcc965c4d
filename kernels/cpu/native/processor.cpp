// Finds out which instruction sets the processor has.
#include "arguments.h"

#if defined(__x86_64__)

#include <cpuid.h>

namespace {

// Clang 14's __builtin_cpu_supports knows neither of these two. They need no more of the system than AVX2 does.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool has_avx_vnni() {
  constexpr unsigned AVX_VNNI_BIT = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI_BIT);
}

}  // namespace

int suits_processor(Build build) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  switch (build) {
    case AVX2:
      return avx2;
    case AVX_VNNI:
      return avx2 && has_avx_vnni();
    case AVX512:
      return avx512;
    case AVX512_VNNI:
      return avx512_vnni;
    case AVX512_BF16:
      // A product with VDPBF16PS is twice as fast as one with float32 FMAs on AMD's Zen 4, but half as fast on Intel's
      // Emerald Rapids: see github.com/iree-org/iree/pull/15089 and github.com/libxsmm/tpp-mlir/pull/1025.
      return avx512_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
    default:
      return build == PORTABLE;
  }
}

#elif defined(__aarch64__)

#include <sys/auxv.h>

int suits_processor(Build build) {
  if (build == NEON_DOTPROD) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  }
  return build == PORTABLE;
}

#else

int suits_processor(Build build) { return build == PORTABLE; }

#endif
