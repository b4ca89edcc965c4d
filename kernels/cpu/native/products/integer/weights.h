// Reads a BlockMatrix, whose layout blocks.py describes.
#pragma once

#include "../../cache_lines.h"
#include "../instruction_set.h"
#include "dot_products.h"

constexpr int QUAD = 4;
constexpr int BLOCK_QUADS = BLOCK / QUAD;
constexpr int CHUNK_BLOCKS = CHUNK / BLOCK;
constexpr int BAND_VECS = BAND / LANES;

// A span is the columns whose products are summed as integers: a block, or half of one.
constexpr int MOST_SPANS = 2;

// How far ahead of its use a stream is fetched, if memory sets the pace. Further ahead is slower on Zen 3.
constexpr int64_t LEAD_BYTES = 512;

// One quad for each output of a band.
struct Plane {
  IntVec vectors[BAND_VECS];
};

// The planes of some neighbouring blocks.
struct Planes {
  const Plane* start;
  int64_t stream_planes;

  const Plane& at(int block, int plane) const { return start[plane * stream_planes + block]; }
};

INLINE IntVec in_each_byte(int byte) { return (IntVec)(BitsVec{} + (uint32_t)byte * 0x01010101u); }

// Takes `count` bits of each byte from bit `from` on, and moves them to bit `to`.
INLINE IntVec move_bits(IntVec bytes, int from, int count, int to) {
  const BitsVec moved = from > to ? (BitsVec)bytes >> (from - to) : (BitsVec)bytes << (to - from);
  return (IntVec)moved & in_each_byte(((1 << count) - 1) << to);
}

// Each code below has BITS planes and SPANS spans to a block.
// `unpack` gives one vector of a quad's values, each plus LIFT.

// A span is short enough for 16 bits to hold half of its sum.
template <int WIDTH, int SPAN_COUNT = 1>
struct NarrowCode {
  static constexpr int BITS = WIDTH;
  static constexpr int SPANS = SPAN_COUNT;
  static constexpr bool NARROW = true;
  static constexpr int LIFT = 1 << (BITS - 1);

  INLINE IntVec unpack(const Planes& planes, int block, int quad, int v) const {
    constexpr int NIBBLE_PLANES = BLOCK_QUADS / 2;
    constexpr int HIGH_BITS = BITS - 4;
    const IntVec low = move_bits(planes.at(block, quad / 2).vectors[v], quad % 2 * 4, 4, 0);
    if constexpr (HIGH_BITS == 0) {
      return low;
    }
    const int place = quad * HIGH_BITS;
    return low | move_bits(planes.at(block, NIBBLE_PLANES + place / 8).vectors[v], place % 8, HIGH_BITS, 4);
  }
};

struct ByteCode {
  static constexpr int BITS = 8;
  static constexpr int SPANS = 1;
  static constexpr bool NARROW = false;
  static constexpr int LIFT = LIFTS_BYTES ? 128 : 0;

  INLINE IntVec unpack(const Planes& planes, int block, int quad, int v) const {
    return planes.at(block, quad).vectors[v] ^ in_each_byte(LIFT);
  }
};

class TableCode {
 public:
  static constexpr int BITS = 4;
  static constexpr int SPANS = 1;
  static constexpr bool NARROW = false;
  static constexpr int LIFT = ByteCode::LIFT;

  explicit TableCode(const int8_t* table) {
    constexpr size_t LENGTH = 1 << BITS;
    for (size_t at = 0; at < sizeof table_; at += LENGTH) {
      std::memcpy((char*)&table_ + at, table, LENGTH);
    }
    table_ ^= in_each_byte(LIFT);
  }

  INLINE IntVec unpack(const Planes& planes, int block, int quad, int v) const {
    return look_up_bytes(table_, NarrowCode<BITS>().unpack(planes, block, quad, v));
  }

 private:
  IntVec table_;
};

// Calls `body` with the matrix's code.
template <class Body>
INLINE void with_code(const BlockMatrix& matrix, Body body) {
  if (matrix.code == INT4 && matrix.group < BLOCK) {
    body(NarrowCode<4, 2>());
  } else if (matrix.code == INT4) {
    body(NarrowCode<4>());
  } else if (matrix.code == INT5) {
    body(NarrowCode<5>());
  } else if (matrix.code == INT6) {
    body(NarrowCode<6, 2>());
  } else if (matrix.code == TABLE4) {
    body(TableCode(matrix.table));
  } else {
    body(ByteCode());
  }
}

// One chunk of one band.
struct ChunkPlace {
  int64_t band;
  int64_t chunk;

  int blocks(const BlockMatrix& matrix) const {
    return std::min<int64_t>(CHUNK_BLOCKS, matrix.blocks - chunk * CHUNK_BLOCKS);
  }

  Planes planes(const BlockMatrix& matrix) const {
    const Plane* start = static_cast<const Plane*>(matrix.values) + band * matrix.blocks + chunk * CHUNK_BLOCKS;
    return {.start = start, .stream_planes = matrix.stream_planes};
  }
};

// The scales and offsets of one chunk's groups, as floats. A weight is value * scale + offset.
class ChunkFactors {
 public:
  using Row = Vec[BAND_VECS];

  explicit ChunkFactors(const BlockMatrix& matrix)
      : matrix_(matrix), group_shift_(std::countr_zero((uint64_t)matrix.group)), has_offsets_(matrix.minimums.data) {}

  bool has_offsets() const { return has_offsets_; }

  // For the group that holds a column of the chunk.
  const Row& scales(int column) const { return scales_[column >> group_shift_]; }
  const Row& offsets(int column) const { return offsets_[column >> group_shift_]; }

  template <class Code>
  INLINE void read(ChunkPlace place) {
    constexpr float LOWEST_VALUE = -(1 << (Code::BITS - 1));
    widen(matrix_.scales, place, [&](int group, int v, Vec scale) { scales_[group][v] = scale; });
    if (has_offsets()) {
      widen(matrix_.minimums, place, [&](int group, int v, Vec minimum) {
        offsets_[group][v] = minimum - LOWEST_VALUE * scales_[group][v];
      });
    }
  }

 private:
  // Gives `keep` each of the chunk's vectors, and starts to fetch those that are LEAD_BYTES further on.
  template <class Keep>
  INLINE void widen(const Factors& factors, ChunkPlace place, Keep keep) const {
    const int64_t chunk_groups = CHUNK >> group_shift_;
    const int64_t first_group = place.chunk * chunk_groups;
    const int groups = std::min(chunk_groups, matrix_.groups - first_group);

    const auto for_each = [&]<class T>(T, auto times_unit) {
      const T* stored = static_cast<const T*>(factors.data) + (place.band * matrix_.groups + first_group) * BAND;
      for (int group = 0; group < groups; group++) {
        UNROLL for (size_t at = 0; at < BAND * sizeof(T); at += CACHE_LINE) {
          prefetch_line((const char*)(stored + group * BAND) + LEAD_BYTES + at);
        }
        UNROLL for (int v = 0; v < BAND_VECS; v++) {
          keep(group, v, times_unit(load(stored + group * BAND + v * LANES), v));
        }
      }
    };
    if (!factors.units) {
      with_float_type(factors.dtype, [&](auto type) { for_each(type, [](Vec factor, int) { return factor; }); });
      return;
    }

    const int64_t chunks = ceil_div(matrix_.blocks, CHUNK_BLOCKS);
    const Half* stored_units = static_cast<const Half*>(factors.units) + (place.band * chunks + place.chunk) * BAND;
    prefetch_line((const char*)stored_units + LEAD_BYTES);
    Row units;
    UNROLL for (int v = 0; v < BAND_VECS; v++) {
      units[v] = load(stored_units + v * LANES);
    }
    for_each(int8_t{}, [&](Vec steps, int v) { return steps * units[v]; });
  }

  const BlockMatrix& matrix_;
  int group_shift_;
  bool has_offsets_;
  Row scales_[CHUNK_BLOCKS * MOST_SPANS];
  Row offsets_[CHUNK_BLOCKS * MOST_SPANS];
};
