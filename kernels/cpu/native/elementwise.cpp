// Scaling, adding and copying activations. Torch could do these, but a recording would leave its calls out.
#include "arguments.h"
#include "threads.h"

void scale(const ScaleCall* call) {
  for_each_token(*call->token_count, [&](int64_t token) {
    const float factor = call->factors.data ? *row_of(call->factors, token) : (float)call->factor;
    float* x = row_of(call->x, token);
    for (int64_t c = 0; c < call->x.width; c++) {
      x[c] *= factor;
    }
  });
}

void add(const TransferCall* call) {
  for_each_token(*call->token_count, [&](int64_t token) {
    const float* source = row_of(call->source, token);
    float* target = row_of(call->target, token);
    for (int64_t c = 0; c < call->target.width; c++) {
      target[c] += source[c];
    }
  });
}

void copy(const TransferCall* call) {
  for_each_token(*call->token_count, [&](int64_t token) {
    std::copy_n(row_of(call->source, token), call->target.width, row_of(call->target, token));
  });
}
