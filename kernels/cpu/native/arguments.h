// Brings calls.h into C++, exports its functions, and helps to read its structs.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {
#include "calls.h"
}
#pragma GCC visibility pop

inline float* row_of(const Matrix& matrix, int64_t index) { return matrix.data + index * matrix.stride; }

// Counts a step's blocks or spans. They end at the first that has no tokens.
template <class Record>
int64_t count_records(const Record* records, int64_t most) {
  int64_t count = 0;
  while (count < most && records[count].tokens > 0) {
    count++;
  }
  return count;
}

inline const Entry& entry_of(const Pool& pool, int slot, int64_t module) {
  return pool.directory[slot * pool.modules + module];
}
