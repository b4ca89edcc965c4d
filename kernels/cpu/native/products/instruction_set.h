// Chooses this build's instruction set, and widens stored values to float32 with it.
//
// Each set's file defines the same names, which portable.h documents. Every set widens exactly.
#pragma once

#if defined(__AVX512F__)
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

constexpr int NIBBLE_TERM_BYTES = PANEL / 2;

// Sign-extends the byte that holds each of the columns [column, column + LANES).
INLINE IntVec load_nibble_bytes(const Nibbles* term, int column) {
  if constexpr (LANES <= NIBBLE_TERM_BYTES) {
    return load_bytes(term + column % NIBBLE_TERM_BYTES);
  } else {
    // One vector holds the whole term, so it takes each byte twice.
    uint64_t twice[2];
    std::memcpy(twice, term, NIBBLE_TERM_BYTES);
    twice[1] = twice[0];
    return load_bytes(twice);
  }
}

// For a vector that holds a whole term: `low` in the lanes of the low nibbles, and `high` in the others.
INLINE BitsVec by_nibble(uint32_t low, uint32_t high) {
  BitsVec lanes;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    lanes[lane] = lane < NIBBLE_TERM_BYTES ? low : high;
  }
  return lanes;
}

// A nibble is sign-extended by shifting it to the top of its lane, and down again.
INLINE Vec load_columns(const Nibbles* term, int column) {
  constexpr int LOW_TO_TOP = 28;
  constexpr int HIGH_TO_TOP = 24;

  const IntVec bytes = load_nibble_bytes(term, column);
  if constexpr (LANES > NIBBLE_TERM_BYTES) {
    return to_floats((IntVec)((BitsVec)bytes << by_nibble(LOW_TO_TOP, HIGH_TO_TOP)) >> LOW_TO_TOP);
  }
  if (column < NIBBLE_TERM_BYTES) {
    return to_floats((IntVec)((BitsVec)bytes << LOW_TO_TOP) >> LOW_TO_TOP);
  }
  return to_floats(bytes >> 4);
}

// As load_columns, for nibbles that are places in a table.
INLINE Vec look_up_columns(const Nibbles* term, int column, const Table& table) {
  const IntVec bytes = load_nibble_bytes(term, column);
  if constexpr (LANES > NIBBLE_TERM_BYTES) {
    return look_up(table, (IntVec)((BitsVec)bytes >> by_nibble(0, 4)));
  }
  return look_up(table, column < NIBBLE_TERM_BYTES ? bytes : bytes >> 4);
}
