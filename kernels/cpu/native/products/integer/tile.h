// The register tile of the integer products: a few tokens by one band of outputs, over some blocks of one chunk.
//
// A span's products are summed exactly, and the spans are added up in their order. So a token's result is the same,
// bit for bit, in a tile of any height.
#pragma once

#include "../tile.h"
#include "rounding.h"

// One token's running results for a band.
struct Totals {
  Vec vectors[BAND_VECS];
};

// A chunk's values, unpacked to bytes. They stay in the L1 cache while all the tokens go by.
template <bool IS_NARROW>
struct Unpacked {
  static constexpr bool NARROW = IS_NARROW;

  const Plane* planes;

  INLINE IntVec weights(int block, int quad, int v) const { return planes[block * BLOCK_QUADS + quad].vectors[v]; }
};

// A chunk's values as they are stored. Reading them leaves them unpacked in `kept`.
template <class Code>
struct Unpacking {
  static constexpr bool NARROW = Code::NARROW;

  Code code;
  Planes planes;
  Plane* kept;

  INLINE IntVec weights(int block, int quad, int v) const {
    const IntVec bytes = code.unpack(planes, block, quad, v);
    kept[block * BLOCK_QUADS + quad].vectors[v] = bytes;
    return bytes;
  }
};

// A chunk's values as they are stored, for one use. Reading them fetches later ones, a line at a time: a burst of
// fetches would hold up the loads behind it.
template <class Code>
struct Streaming {
  static constexpr bool NARROW = Code::NARROW;

  Code code;
  Planes planes;

  INLINE IntVec weights(int block, int quad, int v) const {
    const bool starts_line = v * sizeof(IntVec) % CACHE_LINE == 0;
    if (starts_line && quad < Code::BITS) {
      prefetch_line((const char*)&planes.at(block, quad).vectors[v] + LEAD_BYTES);
    }
    return code.unpack(planes, block, quad, v);
  }
};

// What a tile fetches for each block that it multiplies: some planes of the next chunk, and some of an adapter.
struct Fetches {
  Planes next_chunk;
  int first_plane;
  int end_plane;
  Stream adapters;  // It moves on by one step for each token.
};

// Sums one span of one block. `x` is the first row's block.
template <int ROWS, int SPANS, class Values>
INLINE void sum_span(IntVec (&sums)[ROWS][BAND_VECS], const RoundedBlock* x, const Values& values, int block,
                     int span) {
  constexpr int SPAN_QUADS = BLOCK_QUADS / SPANS;
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < BAND_VECS; v++) {
      sums[r][v] = splat_integer(x[r * CHUNK_BLOCKS].starts[span]);
    }
  }
  UNROLL for (int quad = span * SPAN_QUADS; quad < (span + 1) * SPAN_QUADS; quad++) {
    const auto inputs = [&](int r) { return splat_integer(x[r * CHUNK_BLOCKS].quads[quad]); };
    const auto weights = [&](int v) { return in_register(values.weights(block, quad, v)); };
    outer_product<Values::NARROW ? add_narrow : add_bytes>(sums, inputs, weights);
  }
}

// Adds the sums of the span that starts at `column` to the totals.
template <bool NARROW, bool HAS_OFFSETS, int ROWS>
INLINE void add_scaled(const IntVec (&sums)[ROWS][BAND_VECS], const RoundedBlock* x, int span,
                       const ChunkFactors& factors, int column, Totals* totals) {
  const ChunkFactors::Row& scales = factors.scales(column);
  const ChunkFactors::Row& offsets = factors.offsets(column);
  UNROLL for (int r = 0; r < ROWS; r++) {
    const Vec input_scale = splat(x[r * CHUNK_BLOCKS].scale);
    const Vec input_sum = splat(x[r * CHUNK_BLOCKS].sums[span]);
    UNROLL for (int v = 0; v < BAND_VECS; v++) {
      const IntVec sum = NARROW ? whole_sums(sums[r][v]) : sums[r][v];
      Vec total = totals[r].vectors[v];
      add_product(total, to_floats(sum), scales[v] * input_scale);
      if constexpr (HAS_OFFSETS) {
        add_product(total, offsets[v], input_sum);
      }
      totals[r].vectors[v] = total;
    }
  }
}

template <int ROWS, int SPANS, class Values>
INLINE void multiply_block(const RoundedBlock* x, const Values& values, const ChunkFactors& factors, int block,
                           Totals* totals) {
  UNROLL for (int span = 0; span < SPANS; span++) {
    IntVec sums[ROWS][BAND_VECS];
    sum_span<ROWS, SPANS>(sums, x, values, block, span);
    const int column = block * BLOCK + span * (BLOCK / SPANS);
    if (factors.has_offsets()) {
      add_scaled<Values::NARROW, true>(sums, x, span, factors, column, totals);
    } else {
      add_scaled<Values::NARROW, false>(sums, x, span, factors, column, totals);
    }
  }
}

// Adds the first `blocks` blocks of a chunk to ROWS tokens' totals.
template <int ROWS, int SPANS, class Values>
TILE_FUNCTION void integer_tile(const RoundedBlock* x, const Values values, const ChunkFactors& factors, int blocks,
                                Totals* totals, Fetches& fetches) {
  for (int block = 0; block < blocks; block++) {
    asm volatile("" ::: "memory");  // Otherwise GCC holds totals in the registers that the sums need.
    for (int plane = fetches.first_plane; plane < fetches.end_plane; plane++) {
      prefetch(&fetches.next_chunk.at(block, plane), sizeof(Plane));
    }
    prefetch(fetches.adapters.at, ROWS * fetches.adapters.step);
    fetches.adapters.at += ROWS * fetches.adapters.step;
    multiply_block<ROWS, SPANS>(x + block, values, factors, block, totals);
  }
}

// As integer_tile, for a lone token. Its totals stay in registers.
template <class Code>
TILE_FUNCTION void lone_tile(const RoundedBlock* x, const Streaming<Code> values, const ChunkFactors& factors,
                             int blocks, Totals* totals) {
  Totals held = *totals;
  for (int block = 0; block < blocks; block++) {
    multiply_block<1, Code::SPANS>(x + block, values, factors, block, &held);
  }
  *totals = held;
}

// Adds the blocks of a chunk that have a bit in `chosen` to one token's totals.
template <int SPANS, class Values>
TILE_FUNCTION void add_chosen_blocks(const RoundedBlock* x, const Values values, const ChunkFactors& factors,
                                     unsigned chosen, Totals* totals) {
  for (; chosen != 0; chosen &= chosen - 1) {
    const int block = std::countr_zero(chosen);
    multiply_block<1, SPANS>(x + block, values, factors, block, totals);
  }
}
