// Redefines the intrinsics of AVX-VNNI and AVX-512, so that their code runs on a processor with AVX2. It goes before
// each source file. SIMDe has most of them. The others are below, and follow Intel's descriptions.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // The products unroll their loops, so inlining would multiply the time to compile.
#include <simde/x86/avx512.h>

namespace emulated {

template <class Lane, int COUNT>
using Lanes [[gnu::vector_size(COUNT * sizeof(Lane))]] = Lane;

// Applies an AVX instruction to each half of its operand, and joins the results.
template <class Whole, class Half, class Operand, class Instruction>
[[gnu::noinline]] Whole by_halves(Operand operand, Instruction instruction) {
  Half halves[2];
  __builtin_memcpy(halves, &operand, sizeof halves);
  const decltype(instruction(halves[0])) results[] = {instruction(halves[0]), instruction(halves[1])};
  return __builtin_bit_cast(Whole, results);
}

inline __m512 cvtph_ps(__m256i halves) {
  return by_halves<__m512, __m128i>(halves, [](__m128i half) { return _mm256_cvtph_ps(half); });
}

template <class From, class To, class Result, class Operand>
[[gnu::noinline]] Result convert(Operand operand) {
  return (Result) __builtin_convertvector((Lanes<From, 16>)operand, Lanes<To, 16>);
}

// The kernels write this one as assembly. Its operands are in Intel's order.
template <class Floats>
[[gnu::noinline]] void vfmadd231ps(Floats& sum, Floats a, Floats b) {
  for (unsigned half = 0; half < sizeof sum / sizeof(__m256); half++) {
    __m256& part = ((__m256*)&sum)[half];
    part = _mm256_fmadd_ps(((__m256*)&a)[half], ((__m256*)&b)[half], part);
  }
}

[[gnu::noinline]] inline __m512 flush_subnormals(__m512 floats) {
  const auto bits = (Lanes<uint32_t, 16>)floats;
  return (__m512)((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}

// It adds the odd elements' product first, rounds after each product, and takes subnormal numbers for zero.
template <class Pairs, class OtherPairs>
[[gnu::noinline]] __m512 dpbf16_ps(__m512 sum, Pairs a, OtherPairs b) {
  const auto a_bits = __builtin_bit_cast(Lanes<uint32_t, 16>, a);
  const auto b_bits = __builtin_bit_cast(Lanes<uint32_t, 16>, b);
  const auto add_product = [&](Lanes<uint32_t, 16> left, Lanes<uint32_t, 16> right) {
    vfmadd231ps(sum, flush_subnormals((__m512)left), flush_subnormals((__m512)right));
    sum = flush_subnormals(sum);
  };
  sum = flush_subnormals(sum);
  add_product(a_bits & 0xffff0000, b_bits & 0xffff0000);
  add_product(a_bits << 16, b_bits << 16);
  return sum;
}

// It rounds to the nearest even, takes subnormal numbers for zero, and makes a NaN quiet.
[[gnu::noinline]] inline __m256bh cvtneps_pbh(__m512 floats) {
  const auto bits = (Lanes<uint32_t, 16>)flush_subnormals(floats);
  const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const auto halves = (bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : rounded;
  return __builtin_bit_cast(__m256bh, __builtin_convertvector(halves, Lanes<uint16_t, 16>));
}

}  // namespace emulated

// SIMDe 0.7.4 gives this alias two arguments too many.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// A later SIMDe has some of these.
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtneps_pbh
#undef _mm512_dpbf16_ps
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtepi8_epi32 emulated::convert<int8_t, int32_t, __m512i, __m128i>
#define _mm512_cvtepu16_epi32 emulated::convert<uint16_t, int32_t, __m512i, __m256i>
#define _mm512_cvtneps_pbh emulated::cvtneps_pbh
#define _mm512_dpbf16_ps emulated::dpbf16_ps
