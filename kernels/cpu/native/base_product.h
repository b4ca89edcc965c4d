// The base model's share of a linear layer.
#pragma once

#include "calls.h"
#include "product.h"

// x as the packed matrix reads it. It lasts until the next call.
Matrix base_input(const LinearCall& call);

// Rows [row, row + rows) of y, for up to `most` panels from `panel` on. It fetches `adapters` meanwhile.
void multiply_base(const LinearCall& call, const Matrix& x, int64_t row, int64_t rows, int64_t panel, int64_t most,
                   Stream adapters);
