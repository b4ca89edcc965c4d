// What the kinds of register tile share. A tile is a block of a product whose sums all stay in registers.
//
// Each output is summed in an order that does not depend on its tile, so a token's result is the same,
// bit for bit, whatever else is in the batch.
#pragma once

#include "instruction_set.h"

// A function of its own, with no calls in it, keeps its sums in registers.
#define TILE_FUNCTION __attribute__((noinline, flatten))

constexpr int TALLEST_TILE = 6;

// Calls body.operator()<ROWS>() with `rows`, which is from 1 to MAX, as the constant ROWS.
template <int MAX, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == MAX) {
    body.template operator()<MAX>();
  } else if constexpr (MAX > 1) {
    with_rows<MAX - 1>(rows, body);
  }
}

// ADD(sums[r][c], right(c), left(r)). The shorter side is held in registers while the other goes by.
template <auto ADD = add_product, class Sum, int ROWS, int COLUMNS, class Left, class Right>
INLINE void outer_product(Sum (&sums)[ROWS][COLUMNS], Left left, Right right) {
  if constexpr (ROWS < COLUMNS) {
    decltype(left(0)) held[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      held[r] = left(r);
    }
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      const auto passing = right(c);
      UNROLL for (int r = 0; r < ROWS; r++) {
        ADD(sums[r][c], passing, held[r]);
      }
    }
  } else {
    decltype(right(0)) held[COLUMNS];
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      held[c] = right(c);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      const auto passing = left(r);
      UNROLL for (int c = 0; c < COLUMNS; c++) {
        ADD(sums[r][c], held[c], passing);
      }
    }
  }
}
