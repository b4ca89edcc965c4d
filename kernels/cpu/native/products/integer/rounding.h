// Activations rounded to bytes, for the integer products. Each token is rounded by itself.
//
// A block's step follows its largest value, so a block with an outlier loses the most. Such a block is refined: what
// its rounding left over is rounded again, and multiplied too.
#pragma once

#include "weights.h"

// BLOCK inputs of one token, each a byte times `scale`.
struct RoundedBlock {
  int32_t quads[BLOCK_QUADS];
  float scale;
  int32_t starts[MOST_SPANS];  // where a span's sum starts, so as to take off what the weights' lift adds
  float sums[MOST_SPANS];      // of a span's rounded inputs, which its offset multiplies
};

// How a matrix wants its inputs.
struct InputForm {
  int spans;
  int lift;
  bool narrow;
};

// It lasts until its thread makes another. A chunk's blocks lie together, token after token, as tiles read them.
class RoundedInputs {
 public:
  RoundedInputs(const LinearCall& call, InputForm form);

  const RoundedBlock* blocks(int64_t chunk, int64_t token) const {
    return blocks_ + index(chunk, token) * CHUNK_BLOCKS;
  }

  // As `blocks`, but only the refined ones have been written.
  const RoundedBlock* remainders(int64_t chunk, int64_t token) const {
    return remainders_ + index(chunk, token) * CHUNK_BLOCKS;
  }

  // A bit for each of the chunk's blocks.
  unsigned refined(int64_t chunk, int64_t token) const { return refined_[index(chunk, token)]; }

 private:
  int64_t index(int64_t chunk, int64_t token) const { return chunk * tokens_ + token; }

  template <int SPANS>
  void round_token(const float* x, int64_t block_count, int64_t token, InputForm form);

  int64_t tokens_;
  RoundedBlock* blocks_;
  RoundedBlock* remainders_;
  uint8_t* refined_;
};
