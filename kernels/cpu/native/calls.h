// The arguments of each kernel. calls.py mirrors them field by field, and every field is 8 bytes.
#pragma once

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// See pool.py.
constexpr int LINE = 64;
struct Entry {
  int32_t rank;
  float scale;
  int32_t a, b, dense, gain, shift, rows;
};

// See step.py.
constexpr int PAGE_TOKENS = 16, TILE_TOKENS = 16;
struct Tile { int32_t first, count, slot; };
struct Block { int32_t first, count, row, position, length; };

struct Matrix {
  float* data;
  int64_t stride, width;
  float* row(int64_t index) const { return data + index * stride; }
};

struct Segments {
  const int32_t *token_count, *slots;
  const Tile* tiles;
  int64_t max_tiles;
  const void* storage;
  Dtype dtype;
  int64_t page_shift;  // log2 of the lines in a page
  const int32_t* page_table;
  int64_t pages;
  const Entry* directory;
  int64_t parts;

  const Entry& entry(int slot, int64_t part) const { return directory[slot * parts + part]; }
};

// See quantized.py. All of it is 0 for a matrix of floats.
struct Scaling {
  int64_t columns, group;
  const float *scales, *zeros;  // [panels, groups, 16]
  const int32_t* order;
};

struct LinearCall {
  Matrix x, y;
  const void* weight;  // [panels, inputs, 16]
  Dtype dtype;
  const float* bias;
  Scaling scaling;
  int64_t first_part, widths[3];
  Segments segments;
};

struct NormCall {
  Matrix residual, update, y;
  const float *weight, *bias;
  double eps;
  int64_t width, part;  // A wider matrix has several runs of `width` in each token.
  Segments segments;
};

enum Activation : int64_t { SILU, GELU, GELU_TANH };

struct ActivationCall {
  Matrix x, y;
  Activation activation;
  const int32_t* token_count;
};

struct ConvCall {
  Matrix bcx, y;
  float* state;
  const float *weight, *bias;
  int64_t kept, taps, part;
  const int32_t *rows, *positions, *page_table;
  int64_t row_pages;
  Segments segments;
};

struct AttentionCall {
  Matrix qkv, y;
  void* cache;  // [pages, kv_heads], each keys as [head_dim, 16] then values as [16, head_dim], head_dim padded to 16
  Dtype dtype;
  Matrix rope;
  const float* kv_scales;
  int64_t heads, kv_heads, head_dim, behind, ahead;
  double scale, softcap;  // A softcap of 0 is none.
  const Block* blocks;
  int64_t max_blocks;
  const int32_t* page_table;
  int64_t row_pages;
};

struct SampleCall {
  Matrix logits;
  int64_t count;
  const struct { float inverse_temperature, top_p, log_min_p; }* floats;
  const struct { uint32_t top_k, key[2]; }* integers;
  int32_t* tokens;
};
