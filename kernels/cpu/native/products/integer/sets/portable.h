// The integer products of a processor that has no file of its own. It uses only the compiler's vector extensions.
//
// Each 32-bit lane holds a quad: four bytes that belong to one output. The inputs' bytes are from -127 to 127.
#pragma once

#include "../../../simd.h"

// The rows of the tallest tile.
constexpr int INTEGER_ROWS = 1;

// Whether add_narrow keeps a lane's sum in two halves of 16 bits, one for each half of the quad. They may wrap round.
constexpr bool SUMS_IN_HALVES = true;

// Whether add_bytes wants each weight plus 128, as an unsigned byte.
constexpr bool LIFTS_BYTES = false;

// Whether add_bytes needs the two inputs of each half of a quad to add up to no more than 128 in size.
constexpr bool PAIRS_SATURATE = false;

using SignedHalves = int16_t __attribute__((vector_size(sizeof(IntVec))));
using UnsignedHalves = uint16_t __attribute__((vector_size(sizeof(IntVec))));

// Multiplies signed bytes, and adds each two neighbours. Only this file needs it.
INLINE UnsignedHalves multiply_pairs(IntVec a, IntVec b) {
  const auto even = [](IntVec bytes) { return (SignedHalves)((UnsignedHalves)bytes << 8) >> 8; };
  const auto odd = [](IntVec bytes) { return (SignedHalves)bytes >> 8; };
  return (UnsignedHalves)(even(a) * even(b) + odd(a) * odd(b));
}

// Adds each quad's dot product to its sum, for weights from 0 to 63.
INLINE void add_narrow(IntVec& sums, IntVec weights, IntVec inputs) {
  sums = (IntVec)((UnsignedHalves)sums + multiply_pairs(weights, inputs));
}

// Turns the sums of add_narrow into 32-bit integers.
INLINE IntVec whole_sums(IntVec sums) { return ((IntVec)((BitsVec)sums << 16) >> 16) + (sums >> 16); }

// Adds each quad's dot product to a 32-bit sum, for weights of 8 bits.
INLINE void add_bytes(IntVec& sums, IntVec weights, IntVec inputs) {
  sums += whole_sums((IntVec)multiply_pairs(weights, inputs));
}

// Replaces each byte, which is from 0 to 15, by that place of `table`. The table fills each 16 bytes of its vector.
__attribute__((noinline)) inline IntVec look_up_bytes(IntVec table, IntVec places) {
  const SignedBytes from = (SignedBytes)table;
  SignedBytes found = (SignedBytes)places;
  for (size_t i = 0; i < sizeof found; i++) {
    found[i] = from[found[i]];
  }
  return (IntVec)found;
}
