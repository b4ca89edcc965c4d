// The base model's share of a linear layer.
#pragma once

#include "panel_product.h"

// The block of the output that one task computes.
struct OutputBlock {
  int64_t first_row;
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
};

// Returns x as the packed matrix reads it. The result lasts until the next call.
Matrix base_input(const LinearCall& call);

// Writes one block of x · weight + bias, and fetches `adapters` meanwhile.
void multiply_base(const LinearCall& call, const Matrix& x, const OutputBlock& block, Stream adapters);
