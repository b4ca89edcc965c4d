// Chooses this build's instruction set, and widens stored values to float32 with it.
//
// Each set's file defines the same names, which portable.h documents. Every set widens exactly.
#pragma once

#if defined(LORAKEET_WIDE)
#include "portable.h"
#elif defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "portable.h"
#endif

INLINE Vec to_floats(IntVec integers) { return __builtin_convertvector(integers, Vec); }

INLINE Vec load(const int8_t* from) { return to_floats(load_bytes(from)); }

// Loads columns [column, column + LANES) of one term of a panel.
template <class T>
INLINE Vec load_columns(const T* term, int column) {
  return load(term + column);
}

// A nibble is sign-extended by shifting it to the top of its lane, and down again.
INLINE Vec load_columns(const Nibbles* term, int column) {
  constexpr int TERM_BYTES = PANEL / 2;
  constexpr int LOW_TO_TOP = 28;
  constexpr int HIGH_TO_TOP = 24;

  if constexpr (LANES <= TERM_BYTES) {
    const IntVec bytes = load_bytes(term + column % TERM_BYTES);
    if (column < TERM_BYTES) {
      return to_floats((IntVec)((BitsVec)bytes << LOW_TO_TOP) >> LOW_TO_TOP);
    }
    return to_floats(bytes >> 4);
  } else {
    // One vector holds the whole term, so it takes each byte twice.
    uint64_t twice[2];
    std::memcpy(twice, term, TERM_BYTES);
    twice[1] = twice[0];
    BitsVec to_top;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
      to_top[lane] = lane < TERM_BYTES ? LOW_TO_TOP : HIGH_TO_TOP;
    }
    return to_floats((IntVec)((BitsVec)load_bytes(twice) << to_top) >> LOW_TO_TOP);
  }
}
