// Paged attention. A task is one block of tokens under one KV head. T is the type of the cache's values.
#include "kv_cache.h"
#include "products/panel_product.h"
#include "threads.h"
#include "vector_math.h"

namespace {

float key_scale(const AttentionCall& call, int64_t kv_head) { return call.kv_scales ? call.kv_scales[kv_head] : 1; }

float value_scale(const AttentionCall& call, int64_t kv_head) {
  return call.kv_scales ? call.kv_scales[call.kv_heads + kv_head] : 1;
}

// `rope` holds `pairs` cosines, then as many sines.
void rotate(float* __restrict head, const float* __restrict rope, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i++) {
    const float low = head[i];
    const float high = head[pairs + i];
    head[i] = low * rope[i] - high * rope[pairs + i];
    head[pairs + i] = high * rope[i] + low * rope[pairs + i];
  }
}

void divide(float* values, int64_t count, float divisor) {
  for (int64_t i = 0; i < count; i++) {
    values[i] /= divisor;
  }
}

// Rotates the block's keys in place, and writes them and its values to the cache.
template <class T>
void rotate_and_store(const AttentionCall& call, const QueryBlock& block, int64_t kv_head) {
  const int64_t dim = call.head_dim;
  const History<T> history(call, block.row, kv_head);
  for (int64_t i = 0; i < block.tokens; i++) {
    const int64_t token = block.first + i;
    float* key = row_of(call.qkv, token) + (call.heads + kv_head) * dim;
    float* value = key + call.kv_heads * dim;
    rotate(key, row_of(call.rope, token), call.rope.width / 2);
    if (call.kv_scales) {
      divide(key, dim, key_scale(call, kv_head));
      divide(value, dim, value_scale(call, kv_head));
    }

    const int64_t position = block.position + i;
    const int64_t page = position / PAGE_TOKENS;
    const int64_t offset = position % PAGE_TOKENS;
    T* stored_key = history.keys(page) + offset;
    T* stored_value = history.values(page) + offset * history.padded_dim;
    for (int64_t d = 0; d < dim; d++) {
      narrow(key[d], stored_key + d * PAGE_TOKENS);
    }
    for (int64_t d = 0; d < dim; d++) {
      narrow(value[d], stored_value + d);
    }
  }
}

void scale_into(float* to, const float* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i++) {
    to[i] = from[i] * scale;
  }
}

// scores[rows, pages * PAGE_TOKENS] = queries · keys^T
template <class T>
INLINE void score(const Matrix& queries, int64_t rows, const History<T>& history, int64_t pages, const Matrix& scores) {
  constexpr int64_t BATCH = 4;  // The next batch of pages is fetched while this one is multiplied.
  const Keys<T> keys{history};
  int64_t fetched = 0;
  for (int64_t page = 0; page < pages; page += BATCH) {
    for (; fetched < std::min(pages, page + 2 * BATCH); fetched++) {
      history.fetch(fetched);
    }
    const int64_t count = std::min(BATCH, pages - page);
    panel_product(queries.data, queries.stride, rows, keys, page, count, scores.data + page * PANEL, scores.stride);
  }
}

void apply_softcap(float* scores, int64_t count, float cap) {
  const float inverse_cap = 1 / cap;
  for (int64_t i = 0; i < count; i += LANES) {
    store(scores + i, cap * tanh(load(scores + i) * inverse_cap));
  }
}

// `count` is a whole number of panels.
INLINE float highest(const float* scores, int64_t count) {
  Vec best = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += PANEL) {
    Vec best_in_panel = load(scores + i);
    UNROLL for (int v = 1; v < PANEL_VECS; v++) {
      best_in_panel = larger(best_in_panel, load(scores + i + v * LANES));
    }
    best = larger(best, best_in_panel);
  }
  return max_lanes(best);
}

// Turns scores [begin, end) of `count` into softmax's numerators, zeroes the others, and returns the denominator.
float softmax_weights(float* scores, int64_t begin, int64_t end, int64_t count) {
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + end, scores + count, -INFINITY);
  const float top = highest(scores, count);
  Vec total{};
  for (int64_t i = 0; i < count; i += LANES) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total);
}

// mixed[rows, padded_dim] = weights · values
template <class T>
INLINE void mix(const Matrix& weights, int64_t rows, const History<T>& history, int64_t tokens, const Matrix& mixed) {
  constexpr int64_t STRETCH = 8 * PAGE_TOKENS;  // Its values and weights stay in the L1 cache for every tile.
  const int64_t panels = mixed.width / PANEL;
  std::fill_n(mixed.data, rows * mixed.stride, 0.0f);
  for (int64_t first = 0; first < tokens; first += STRETCH) {
    const Values<T> values{
        .history = history,
        .first_page = first / PAGE_TOKENS,
        .tokens = std::min(STRETCH, tokens - first),
        .stride = history.padded_dim,
    };
    panel_product(weights.data + first, weights.stride, rows, values, 0, panels, mixed.data, mixed.stride);
  }
}

// The products have one row for each query head of each token.
template <class T>
void attend(const AttentionCall& call, const QueryBlock& block, int64_t kv_head) {
  const int64_t dim = call.head_dim;
  const int64_t group = call.heads / call.kv_heads;
  const int64_t rows = block.tokens * group;
  const auto head_of = [&](const Matrix& matrix, int64_t row) {
    const int64_t token = block.first + row / group;
    const int64_t head = kv_head * group + row % group;
    return row_of(matrix, token) + head * dim;
  };

  // Pages that lie before the window are left out, and positions count from the first page that does not.
  History<T> history(call, block.row, kv_head);
  const int64_t skipped_pages = std::max<int64_t>(0, block.position - call.behind) / PAGE_TOKENS;
  history.pages += skipped_pages;
  const int64_t first_position = block.position - skipped_pages * PAGE_TOKENS;
  const int64_t length = block.length - skipped_pages * PAGE_TOKENS;
  const int64_t tokens = std::min(first_position + block.tokens + call.ahead, length);
  const int64_t pages = ceil_div(tokens, PAGE_TOKENS);

  // `heads` holds the scaled queries at first, and the mixed values later.
  static thread_local Scratch<float> scratch;
  const int64_t padded_dim = history.padded_dim;
  const int64_t score_stride = odd_stride(tokens);
  float* memory = scratch.get(rows * (padded_dim + score_stride + 1));
  const Matrix heads{.data = memory, .stride = padded_dim, .width = padded_dim};
  const Matrix scores{.data = row_of(heads, rows), .stride = score_stride, .width = pages * PAGE_TOKENS};
  float* totals = row_of(scores, rows);

  // For the usual scale this is exactly a division by float32's sqrt(dim).
  const float query_scale = key_scale(call, kv_head) / (float)(1 / call.scale);
  for (int64_t row = 0; row < rows; row++) {
    float* query = head_of(call.qkv, row);
    rotate(query, row_of(call.rope, block.first + row / group), call.rope.width / 2);
    scale_into(row_of(heads, row), query, dim, query_scale);
  }
  score(heads, rows, history, pages, scores);

  for (int64_t row = 0; row < rows; row++) {
    if (call.softcap != 0) {
      apply_softcap(row_of(scores, row), scores.width, call.softcap);
    }
    const int64_t position = first_position + row / group;
    const int64_t begin = std::max<int64_t>(0, position - call.behind);
    const int64_t end = std::min(tokens, position + call.ahead + 1);
    totals[row] = softmax_weights(row_of(scores, row), begin, end, scores.width);
  }

  mix(scores, rows, history, tokens, heads);
  for (int64_t row = 0; row < rows; row++) {
    scale_into(head_of(call.y, row), row_of(heads, row), dim, value_scale(call, kv_head) / totals[row]);
  }
}

int64_t count_blocks(const AttentionCall& call) {
  int64_t count = 0;
  while (count < call.max_blocks && call.blocks[count].tokens > 0) {
    count++;
  }
  return count;
}

template <class T>
void run_attention(const AttentionCall& call) {
  const int64_t blocks = count_blocks(call);
  const int64_t tasks = blocks * call.kv_heads;
  if (call.stores) {
    parallel_for(tasks, [&](int64_t task) { rotate_and_store<T>(call, call.blocks[task % blocks], task / blocks); });
  }
  parallel_for(tasks, [&](int64_t task) { attend<T>(call, call.blocks[task % blocks], task / blocks); });
}

}  // namespace

void attention(const AttentionCall* call) {
  if (call->dtype == FP8) {
    run_attention<Fp8>(*call);
  } else {
    with_float_type(call->dtype, [&]<class T>(T) { run_attention<T>(*call); });
  }
}
