#include "rounding.h"

#include <functional>

#include "../../threads.h"

namespace {

constexpr int BLOCK_VECS = BLOCK / LANES;
constexpr float LARGEST_BYTE = 127;

// A block is refined if the square of its peak is this many times the token's mean. So at most one in as many is.
constexpr float OUTLIER_RATIO = 8;

using QuadVec = int32_t __attribute__((vector_size(QUAD * sizeof(int32_t))));

// Combines a vector's groups of four lanes into one.
template <class Combine>
INLINE QuadVec fold(IntVec lanes, Combine combine) {
  QuadVec quads[LANES / QUAD];
  std::memcpy(quads, &lanes, sizeof lanes);
  UNROLL for (int i = 1; i < LANES / QUAD; i++) {
    quads[0] = combine(quads[0], quads[i]);
  }
  return quads[0];
}

INLINE int32_t total(QuadVec four) { return four[0] + four[1] + four[2] + four[3]; }

// Gives each lane the sum of itself and its neighbour.
INLINE Vec pair_sums(Vec x) {
  using PairVec = uint64_t __attribute__((vector_size(sizeof(Vec))));
  return x + (Vec)((PairVec)x << 32 | (PairVec)x >> 32);
}

// The size in a block that is to become LARGEST_BYTE. Where pairs saturate, their sums count too: that coarsens the
// step a little, and saves a third of the product's instructions.
// Sizes are compared by their bits, so that a NaN wins and reaches the output.
INLINE float peak_of(const float* x, InputForm form) {
  const auto larger_bits = [](auto a, auto b) { return a > b ? a : b; };
  IntVec peaks{};
  UNROLL for (int v = 0; v < BLOCK_VECS; v++) {
    const Vec values = load(x + v * LANES);
    peaks = larger_bits(peaks, (IntVec)values & INT32_MAX);
    if (PAIRS_SATURATE && !form.narrow) {
      peaks = larger_bits(peaks, (IntVec)pair_sums(values) & INT32_MAX);
    }
  }
  const QuadVec four = fold(peaks, larger_bits);
  return std::bit_cast<float>(larger_bits(larger_bits(four[0], four[1]), larger_bits(four[2], four[3])));
}

// `by_place` has the sum of the bytes at each place of a span's quads.
INLINE int32_t start_of_sum(QuadVec by_place, InputForm form) {
  const int32_t first_half = -form.lift * (by_place[0] + by_place[1]);
  const int32_t second_half = -form.lift * (by_place[2] + by_place[3]);
  if (form.narrow && SUMS_IN_HALVES) {
    return (uint16_t)first_half | (uint32_t)second_half << 16;
  }
  return first_half + second_half;
}

template <int SPANS>
INLINE void round_block(const float* x, float peak, InputForm form, RoundedBlock& block) {
  constexpr float SMALLEST_PEAK = 1e-30f;  // Its inverse is finite.
  constexpr int SPAN_VECS = BLOCK_VECS / SPANS;

  block.scale = std::max(peak, SMALLEST_PEAK) / LARGEST_BYTE;
  const float inverse_scale = 1 / block.scale;
  UNROLL for (int span = 0; span < SPANS; span++) {
    IntVec sums{};
    UNROLL for (int v = span * SPAN_VECS; v < (span + 1) * SPAN_VECS; v++) {
      const Vec shifted = load(x + v * LANES) * inverse_scale + ROUNDER;
      const IntVec steps = (IntVec)((BitsVec)shifted << 24) >> 24;
      const ByteVec bytes = low_bytes(steps);
      std::memcpy((int8_t*)block.quads + v * LANES, &bytes, sizeof bytes);
      sums += steps;
    }
    const QuadVec by_place = fold(sums, std::plus());
    block.sums[span] = block.scale * total(by_place);
    block.starts[span] = start_of_sum(by_place, form);
  }
}

template <int SPANS>
void round_remainder(const float* x, const RoundedBlock& rounded, InputForm form, RoundedBlock& remainder) {
  float left_over[BLOCK];
  for (int i = 0; i < BLOCK; i += LANES) {
    store(left_over + i, load(x + i) - rounded.scale * load((const int8_t*)rounded.quads + i));
  }
  round_block<SPANS>(left_over, peak_of(left_over, form), form, remainder);
}

// Returns a token's inputs in the order of the matrix's columns, and padded with zeros to whole blocks.
const float* whole_blocks(const LinearCall& call, int64_t token) {
  const BlockMatrix& matrix = call.blocks;
  const float* x = row_of(call.x, token);
  const int64_t columns = matrix.blocks * BLOCK;
  if (!matrix.order && call.x.width == columns) {
    return x;
  }
  static thread_local Scratch<float> scratch;
  float* copy = scratch.get(columns);
  for (int64_t column = 0; column < columns; column++) {
    const int64_t source = matrix.order ? matrix.order[column] : column;
    const bool is_padding = source < 0 || source >= call.x.width;
    copy[column] = is_padding ? 0 : x[source];
  }
  return copy;
}

}  // namespace

RoundedInputs::RoundedInputs(const LinearCall& call, InputForm form) : tokens_(*call.segments.token_count) {
  static thread_local Scratch<RoundedBlock> blocks;
  static thread_local Scratch<RoundedBlock> remainders;
  static thread_local Scratch<uint8_t> refined;
  const int64_t token_chunks = tokens_ * ceil_div(call.blocks.blocks, CHUNK_BLOCKS);
  blocks_ = blocks.get(token_chunks * CHUNK_BLOCKS);
  remainders_ = remainders.get(token_chunks * CHUNK_BLOCKS);
  refined_ = refined.get(token_chunks);
  std::fill_n(refined_, token_chunks, 0);

  parallel_for(tokens_, [&](int64_t token) {
    const float* x = whole_blocks(call, token);
    if (form.spans == 1) {
      round_token<1>(x, call.blocks.blocks, token, form);
    } else {
      round_token<2>(x, call.blocks.blocks, token, form);
    }
  });
}

template <int SPANS>
void RoundedInputs::round_token(const float* x, int64_t block_count, int64_t token, InputForm form) {
  static thread_local Scratch<float> scratch;
  float* peaks = scratch.get(block_count);
  float sum_of_squares = 0;
  for (int64_t block = 0; block < block_count; block++) {
    peaks[block] = peak_of(x + block * BLOCK, form);
    sum_of_squares += peaks[block] * peaks[block];
  }
  const float outlier_peak = std::sqrt(OUTLIER_RATIO * sum_of_squares / block_count);

  for (int64_t block = 0; block < block_count; block++) {
    const int64_t own_chunk = index(block / CHUNK_BLOCKS, token);
    const int within_chunk = block % CHUNK_BLOCKS;
    const int64_t at = own_chunk * CHUNK_BLOCKS + within_chunk;
    round_block<SPANS>(x + block * BLOCK, peaks[block], form, blocks_[at]);
    if (peaks[block] > outlier_peak) {
      round_remainder<SPANS>(x + block * BLOCK, blocks_[at], form, remainders_[at]);
      refined_[own_chunk] |= 1 << within_chunk;
    }
  }
}
