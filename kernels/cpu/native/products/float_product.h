// The base model's share of a linear layer, in float32. integer/ has the other way to compute it.
#pragma once

#include "panel_product.h"

// x · weight + bias, cut into tasks: the tokens into blocks of rows, and the outputs into groups of panels.
class FloatProduct {
 public:
  // Prepares the inputs, which last until this thread makes another product.
  explicit FloatProduct(const LinearCall& call);

  int64_t tasks() const { return blocks_ * groups_; }

  // Whether each task has all the tokens, and they take longer to multiply than its weights take to read.
  bool leaves_memory_idle() const { return blocks_ == 1 && passes() > 1; }

  // Writes one task's block of the output, and brings `to_fetch` into the L2 cache meanwhile.
  void run(int64_t task, Memory to_fetch) const;

 private:
  // The number of register tiles that it takes to cover the tokens.
  int64_t passes() const { return ceil_div(tokens_, MAX_ROWS); }

  const LinearCall& call_;
  Matrix x_;
  int64_t tokens_;
  int64_t panels_;
  int64_t block_rows_;
  int64_t blocks_;
  int64_t group_panels_;
  int64_t groups_;
};
