// Finds a step's spans, and the state of each one's row, in the call of a recurrent layer.
#pragma once

#include "arguments.h"

template <class Call>
int64_t count_spans(const Call& call) {
  return count_records(call.spans, call.max_spans);
}

// A row's state is the first in its page table.
template <class Call>
float* state_of(const Call& call, const RowSpan& span) {
  return call.state + call.page_table[span.row * call.row_pages] * call.state_stride;
}
