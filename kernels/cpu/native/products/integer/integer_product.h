// The base product with a BlockMatrix: activations are rounded to bytes, and multiplied as integers.
#pragma once

#include "rounding.h"

// It has the methods of FloatProduct. A task is some tokens by one band of outputs.
class IntegerProduct {
 public:
  explicit IntegerProduct(const LinearCall& call);

  int64_t tasks() const { return ceil_div(tokens_, task_rows_) * bands_; }
  bool leaves_memory_idle() const;
  void run(int64_t task, Memory to_fetch) const;

 private:
  const LinearCall& call_;
  int64_t tokens_;
  int64_t bands_;
  int64_t task_rows_;
  RoundedInputs inputs_;
};
