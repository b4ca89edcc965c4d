// Paged attention. A page of keys is laid out as a panel, so both products use the linear layer's tile.
#include "calls.h"
#include "product.h"
#include "threads.h"

namespace {

static_assert(PAGE_TOKENS == PANEL);

// One row's pages of one KV head.
template <class T>
struct History {
  T* head;
  const int32_t* pages;
  int64_t page_size, head_dim, padded_dim;

  History(const AttentionCall& call, int row, int64_t kv_head)
      : pages(call.page_table + row * call.row_pages), head_dim(call.head_dim), padded_dim(round_up(head_dim, PANEL)) {
    head = static_cast<T*>(call.cache) + kv_head * 2 * PAGE_TOKENS * padded_dim;
    page_size = call.kv_heads * 2 * PAGE_TOKENS * padded_dim;
  }
  T* keys(int64_t page) const { return head + pages[page] * page_size; }
  T* values(int64_t page) const { return keys(page) + PAGE_TOKENS * padded_dim; }
  void fetch(int64_t page) const { prefetch(keys(page), 2 * PAGE_TOKENS * padded_dim * sizeof(T)); }
};

template <class T>
struct Keys {
  const History<T>& history;
  static constexpr int64_t stride = PAGE_TOKENS;

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return history.head_dim; }
  const T* at(int64_t, int64_t page) const { return history.keys(page); }
};

// It stops at the last token: what lies beyond in a page is another request's, and may be NaN.
template <class T>
struct Values {
  const History<T>& history;
  int64_t first_page, tokens, stride;
  static constexpr bool adds_to_output = true;

  int64_t spans() const { return ceil_div(tokens, PAGE_TOKENS); }
  int64_t length(int64_t page) const { return std::min<int64_t>(PAGE_TOKENS, tokens - page * PAGE_TOKENS); }
  const T* at(int64_t page, int64_t panel) const { return history.values(first_page + page) + panel * PANEL; }
};

void rotate(float* __restrict head, const float* __restrict rope, int64_t half) {
  for (int64_t i = 0; i < half; i++) {
    const float low = head[i], high = head[half + i];
    head[i] = low * rope[i] - high * rope[half + i];
    head[half + i] = high * rope[i] + low * rope[half + i];
  }
}

float key_scale(const AttentionCall& call, int64_t kv_head) { return call.kv_scales ? call.kv_scales[kv_head] : 1; }
float value_scale(const AttentionCall& call, int64_t kv_head) { return key_scale(call, call.kv_heads + kv_head); }

template <class T>
void rotate_and_store(const AttentionCall& call, const Block& block, int64_t kv_head) {
  const int64_t dim = call.head_dim, group = call.heads / call.kv_heads, half = call.rope.width / 2;
  const History<T> history(call, block.row, kv_head);
  for (int64_t i = 0; i < block.count; i++) {
    const int64_t position = block.position + i, offset = position % PAGE_TOKENS;
    const float* rope = call.rope.row(block.first + i);
    float *qkv = call.qkv.row(block.first + i), *k = qkv + (call.heads + kv_head) * dim, *v = k + call.kv_heads * dim;
    for (int64_t g = 0; g < group; g++) rotate(qkv + (kv_head * group + g) * dim, rope, half);
    rotate(k, rope, half);
    for (int64_t d = 0; call.kv_scales && d < dim; d++) k[d] /= key_scale(call, kv_head), v[d] /= value_scale(call, kv_head);
    T* keys = history.keys(position / PAGE_TOKENS) + offset;
    T* values = history.values(position / PAGE_TOKENS) + offset * history.padded_dim;
    for (int64_t d = 0; d < dim; d++) narrow(k[d], keys + d * PAGE_TOKENS);
    for (int64_t d = 0; d < dim; d++) narrow(v[d], values + d);
  }
}

void cap_scores(float* scores, int64_t padded, float cap) {
  for (int64_t i = 0; i < padded; i += LANES) store(scores + i, cap * tanh(load(scores + i) * (1 / cap)));
}

// Exponentiates scores [begin, end) of `padded`, zeroes the others, and returns the sum.
float softmax_weights(float* scores, int64_t begin, int64_t end, int64_t padded) {
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + end, scores + padded, -INFINITY);
  Vec best = splat(-INFINITY), total{};
  for (int64_t i = 0; i < padded; i += PANEL) {
    Vec local = load(scores + i);
    UNROLL for (int v = 1; v < PANEL_VECS; v++) local = larger(local, load(scores + i + v * LANES));
    best = larger(best, local);
  }
  const float top = max_lanes(best);
  for (int64_t i = 0; i < padded; i += LANES) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total);
}

template <class T>
void attend(const AttentionCall& call, const Block& block, int64_t kv_head) {
  const int64_t dim = call.head_dim, group = call.heads / call.kv_heads, rows = block.count * group;
  // Pages that lie before the window are left out, and positions count from the first that does not.
  History<T> history(call, block.row, kv_head);
  const int64_t skipped = std::max<int64_t>(0, block.position - call.behind) / PAGE_TOKENS;
  history.pages += skipped;
  const int64_t position = block.position - skipped * PAGE_TOKENS;
  const int64_t tokens = std::min(position + block.count + call.ahead, block.length - skipped * PAGE_TOKENS);
  const int64_t pages = ceil_div(tokens, PAGE_TOKENS);
  // The odd stride keeps the rows of a tile out of each other's cache sets.
  const int64_t padded = pages * PAGE_TOKENS, stride = (pages | 1) * PAGE_TOKENS, wide = history.padded_dim;
  static thread_local Scratch<float> scratch;
  float *heads = scratch.get(rows * (wide + stride + 1)), *scores = heads + rows * wide, *totals = scores + rows * stride;
  const auto head_of = [&](const Matrix& matrix, int64_t row) {
    return matrix.row(block.first + row / group) + (kv_head * group + row % group) * dim;
  };

  const float scale = key_scale(call, kv_head) / (float)(1 / call.scale);
  for (int64_t row = 0; row < rows; row++) {
    const float* query = head_of(call.qkv, row);
    for (int64_t d = 0; d < dim; d++) heads[row * wide + d] = query[d] * scale;
  }
  constexpr int64_t BATCH = 4;
  for (int64_t page = 0, fetched = 0; page < pages; page += BATCH) {
    for (; fetched < std::min(pages, page + 2 * BATCH); fetched++) history.fetch(fetched);
    panel_product(heads, wide, rows, Keys<T>{history}, page, std::min(BATCH, pages - page), scores + page * PANEL, stride);
  }
  for (int64_t row = 0; row < rows; row++) {
    const int64_t own = position + row / group, begin = std::max<int64_t>(0, own - call.behind);
    if (call.softcap) cap_scores(scores + row * stride, padded, call.softcap);
    totals[row] = softmax_weights(scores + row * stride, begin, std::min(tokens, own + call.ahead + 1), padded);
  }
  std::fill_n(heads, rows * wide, 0.0f);
  constexpr int64_t STRETCH = 8 * PAGE_TOKENS;  // Its values and weights stay in the L1 cache for every tile.
  for (int64_t first = 0; first < tokens; first += STRETCH) {
    const Values<T> values{history, first / PAGE_TOKENS, std::min(STRETCH, tokens - first), wide};
    panel_product(scores + first, stride, rows, values, 0, wide / PANEL, heads, wide);
  }
  for (int64_t row = 0; row < rows; row++) {
    float *out = head_of(call.y, row), share = value_scale(call, kv_head) / totals[row];
    for (int64_t d = 0; d < dim; d++) out[d] = heads[row * wide + d] * share;
  }
}

}  // namespace

EXPORT void attention(const AttentionCall* call) {
  int64_t blocks = 0;
  while (blocks < call->max_blocks && call->blocks[blocks].count) blocks++;
  const auto run = [&]<class T>(T) {
    const int64_t tasks = blocks * call->kv_heads;
    parallel_for(tasks, [&](int64_t task) { rotate_and_store<T>(*call, call->blocks[task % blocks], task / blocks); });
    parallel_for(tasks, [&](int64_t task) { attend<T>(*call, call->blocks[task % blocks], task / blocks); });
  };
  if (call->dtype == FP8) run(Fp8{});
  else with_dtype(call->dtype, run);
}
