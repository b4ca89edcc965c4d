// Brings calls.h into C++, exports its functions, and helps to read its structs.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {
#include "calls.h"
}
#pragma GCC visibility pop

inline float* row_of(const Matrix& matrix, int64_t index) { return matrix.data + index * matrix.stride; }

inline const Entry& entry_of(const Pool& pool, int slot, int64_t module) {
  return pool.directory[slot * pool.modules + module];
}
