// Loops that do nothing but read memory, or multiply 8-bit integers, as fast as one core can.

#include <cstddef>
#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
constexpr size_t VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr size_t VECTOR_BYTES = 32;
#else
constexpr size_t VECTOR_BYTES = 16;
#endif
constexpr size_t LINE_BYTES = 64;
constexpr int CHAINS = 12;  // enough sums in flight to hide an instruction's latency

typedef long long Vector __attribute__((vector_size(VECTOR_BYTES)));

static long long sum_lanes(Vector vector) {
  long long sum = 0;
  for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(sum); lane++) sum += vector[lane];
  return sum;
}

// Sums the 64-bit words of `streams` neighbouring runs of `lines` cache lines, taking a line from each in turn.
// Several streams keep more reads in flight than one does, and so may prefetching `ahead` bytes further on.
extern "C" long long read_streams(const char* data, size_t streams, size_t lines, size_t ahead) {
  Vector sums = {};
  for (size_t line = 0; line < lines; line++) {
    for (size_t stream = 0; stream < streams; stream++) {
      const char* start = data + (stream * lines + line) * LINE_BYTES;
      if (ahead) __builtin_prefetch(start + ahead);
      for (size_t at = 0; at < LINE_BYTES; at += VECTOR_BYTES) sums += *reinterpret_cast<const Vector*>(start + at);
    }
  }
  return sum_lanes(sums);
}

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)

// Multiplies each pair of bytes and adds the products to `sums`, in the fewest instructions that this processor has.
static Vector multiply_add(Vector sums, Vector a, Vector b) {
#if defined(__AVX512VNNI__)
  return _mm512_dpbusd_epi32(sums, a, b);
#elif defined(__AVX512BW__)
  return _mm512_add_epi16(sums, _mm512_maddubs_epi16(a, b));
#elif defined(__AVXVNNI__)
  return _mm256_dpbusd_avx_epi32(sums, a, b);
#elif defined(__AVX2__)
  return _mm256_add_epi16(sums, _mm256_maddubs_epi16(a, b));
#else
  return Vector(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#endif
}

// Makes the compiler assume that a value is read and changed, so that it can neither share nor drop a product.
static void hide(Vector& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// Returns how many multiply-adds it did.
extern "C" size_t multiply_bytes(size_t repeats) {
  Vector sums[CHAINS] = {};
  Vector operand = {1};
  for (size_t repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll CHAINS
    for (Vector& sum : sums) {
      hide(operand);
      sum = multiply_add(sum, operand, operand);
    }
  }
#pragma GCC unroll CHAINS
  for (Vector sum : sums) hide(sum);
  return repeats * CHAINS * VECTOR_BYTES;
}

#else

extern "C" size_t multiply_bytes(size_t) { return 0; }

#endif
