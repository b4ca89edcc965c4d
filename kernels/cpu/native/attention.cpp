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
    T* stored_value = history.values(page) + offset * PANEL;
    for (int64_t d = 0; d < dim; d++) {
      narrow(key[d], stored_key + d * PAGE_TOKENS);
    }
    for (int64_t first = 0; first < dim; first += PANEL) {
      const int64_t count = std::min<int64_t>(PANEL, dim - first);
      for (int64_t d = 0; d < count; d++) {
        narrow(value[first + d], stored_value + first * PAGE_TOKENS + d);
      }
    }
  }
}

void scale_into(float* to, const float* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i++) {
    to[i] = from[i] * scale;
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
// `sink` is one more score, which counts only there.
float softmax_weights(float* scores, int64_t begin, int64_t end, int64_t count, float sink) {
  std::fill(scores, scores + begin, -INFINITY);
  std::fill(scores + end, scores + count, -INFINITY);
  const float top = std::max(highest(scores, count), sink);
  Vec total{};
  for (int64_t i = 0; i < count; i += LANES) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  return sink == -INFINITY ? sum_lanes(total) : sum_lanes(total) + std::exp(sink - top);
}

// One of `count` nearly equal parts of some work.
struct Part {
  int64_t index = 0;
  int64_t count = 1;

  // Its first of `total` panels, and the one after its last. Parts meet where the widest tiles do.
  int64_t begin(int64_t total) const { return boundary(index, total); }
  int64_t end(int64_t total) const { return boundary(index + 1, total); }

  int64_t boundary(int64_t part, int64_t total) const {
    constexpr int64_t TILE_PANELS = panels_for(1);
    return std::min(total, ceil_div(total, TILE_PANELS) * part / count * TILE_PANELS);
  }
};

// The stages of one task, in their order. The products have one row for each query head of each token.
// Threads may share out `score` and `mix`. No sum is split between parts, so that changes no bit.
template <class T>
class BlockAttention {
 public:
  BlockAttention(const AttentionCall& call, const QueryBlock& block, int64_t kv_head, Scratch<float>& scratch)
      : call_(call),
        block_(block),
        kv_head_(kv_head),
        group_(call.heads / call.kv_heads),
        rows_(block.tokens * group_),
        history_(call, block.row, kv_head) {
    // Pages that lie before the window are left out, and positions count from the first page that does not.
    const int64_t skipped_pages = std::max<int64_t>(0, block.position - call.behind) / PAGE_TOKENS;
    const int64_t length = block.length - skipped_pages * PAGE_TOKENS;
    history_.pages += skipped_pages;
    first_position_ = block.position - skipped_pages * PAGE_TOKENS;
    tokens_ = std::min(first_position_ + block.tokens + call.ahead, length);
    pages_ = ceil_div(tokens_, PAGE_TOKENS);

    const int64_t head_stride = odd_stride(call.head_dim);
    const int64_t score_stride = odd_stride(tokens_);
    float* memory = scratch.get(rows_ * (head_stride + score_stride + 1));
    heads_ = {.data = memory, .stride = head_stride, .width = history_.padded_dim};
    scores_ = {.data = row_of(heads_, rows_), .stride = score_stride, .width = pages_ * PAGE_TOKENS};
    totals_ = row_of(scores_, rows_);
  }

  void rotate_queries() const {
    // For the usual scale this is exactly a division by float32's sqrt(dim).
    const float query_scale = key_scale(call_, kv_head_) / (float)(1 / call_.scale);
    for (int64_t row = 0; row < rows_; row++) {
      float* query = head_of(call_.qkv, row);
      rotate(query, row_of(call_.rope, token_of(row)), call_.rope.width / 2);
      scale_into(row_of(heads_, row), query, call_.head_dim, query_scale);
    }
  }

  // scores = queries · keys^T, for a part of the pages.
  void score(Part part) const {
    const int64_t begin = part.begin(pages_);
    const int64_t end = part.end(pages_);
    for (int64_t page = begin; page < std::min(end, begin + Keys<T>::PAGES_AHEAD); page++) {
      prefetch(history_.keys(page), history_.padded_dim * PAGE_TOKENS * sizeof(T));
    }
    const Keys<T> keys{.history = history_, .end_page = fetches_ahead() ? end : 0};
    float* out = scores_.data + begin * PAGE_TOKENS;
    panel_product(heads_.data, heads_.stride, rows_, keys, begin, end - begin, out, scores_.stride);
  }

  // Turns the scores into softmax's numerators.
  void weigh() const {
    for (int64_t row = 0; row < rows_; row++) {
      if (call_.softcap != 0) {
        apply_softcap(row_of(scores_, row), scores_.width, call_.softcap);
      }
      const int64_t position = first_position_ + row / group_;
      const int64_t begin = std::max<int64_t>(0, position - call_.behind);
      const int64_t end = std::min(tokens_, position + call_.ahead + 1);
      const float sink = call_.sinks ? call_.sinks[head_index(row)] : -INFINITY;
      totals_[row] = softmax_weights(row_of(scores_, row), begin, end, scores_.width, sink);
    }
  }

  // y = numerators · values / denominators, for a part of the head's columns.
  void mix(Part part) const {
    constexpr int64_t STRETCH_PAGES = Values<T>::STRETCH_PAGES;
    const int64_t first_panel = part.begin(heads_.width / PANEL);
    const int64_t panels = part.end(heads_.width / PANEL) - first_panel;
    const int64_t first_column = first_panel * PANEL;
    for (int64_t page = 0; page < std::min(pages_, STRETCH_PAGES); page++) {
      prefetch(history_.values(page) + first_panel * SQUARE, panels * SQUARE * sizeof(T));
    }
    for (int64_t row = 0; row < rows_; row++) {
      std::fill_n(row_of(heads_, row) + first_column, panels * PANEL, 0.0f);
    }

    for (int64_t page = 0; page < pages_; page += STRETCH_PAGES) {
      const Values<T> values{
          .history = history_,
          .first_page = page,
          .tokens = std::min(STRETCH_PAGES * PAGE_TOKENS, tokens_ - page * PAGE_TOKENS),
          .end_page = fetches_ahead() ? pages_ : 0,
      };
      const float* weights = scores_.data + page * PAGE_TOKENS;
      float* out = heads_.data + first_column;
      panel_product(weights, scores_.stride, rows_, values, first_panel, panels, out, heads_.stride);
    }

    const int64_t columns = std::min(panels * PANEL, call_.head_dim - first_column);
    for (int64_t row = 0; row < rows_; row++) {
      const float scale = value_scale(call_, kv_head_) / totals_[row];
      scale_into(head_of(call_.y, row) + first_column, row_of(heads_, row) + first_column, columns, scale);
    }
  }

 private:
  // Many rows take longer to multiply than the cache takes to read, and each of their passes would fetch it again.
  bool fetches_ahead() const { return rows_ <= 2 * MAX_ROWS; }

  int64_t token_of(int64_t row) const { return block_.first + row / group_; }

  int64_t head_index(int64_t row) const { return kv_head_ * group_ + row % group_; }

  float* head_of(const Matrix& matrix, int64_t row) const {
    return row_of(matrix, token_of(row)) + head_index(row) * call_.head_dim;
  }

  const AttentionCall& call_;
  const QueryBlock& block_;
  int64_t kv_head_;
  int64_t group_;
  int64_t rows_;
  History<T> history_;
  int64_t first_position_;
  int64_t tokens_;  // that some query sees
  int64_t pages_;
  Matrix heads_;  // the scaled queries at first, and the mixed values later
  Matrix scores_;
  float* totals_;
};

template <class T>
void attend(const AttentionCall& call, const QueryBlock& block, int64_t kv_head) {
  static thread_local Scratch<float> scratch;
  const BlockAttention<T> task(call, block, kv_head, scratch);
  task.rotate_queries();
  task.score(Part{});
  task.weigh();
  task.mix(Part{});
}

// With fewer tasks than threads, as when one request decodes under one KV head, each task is cut into `parts`.
template <class T>
void attend_in_parts(const AttentionCall& call, int64_t blocks, int64_t parts) {
  const int64_t count = blocks * call.kv_heads;
  static std::vector<Scratch<float>> scratches(thread_count());
  std::vector<BlockAttention<T>> tasks;
  for (int64_t task = 0; task < count; task++) {
    tasks.emplace_back(call, call.blocks[task % blocks], task / blocks, scratches[task]);
  }
  parallel_for(count, [&](int64_t task) { tasks[task].rotate_queries(); });
  parallel_for(count * parts, [&](int64_t i) { tasks[i / parts].score({.index = i % parts, .count = parts}); });
  parallel_for(count, [&](int64_t task) { tasks[task].weigh(); });
  parallel_for(count * parts, [&](int64_t i) { tasks[i / parts].mix({.index = i % parts, .count = parts}); });
}

// Returns how many threads should share each task. A part must be worth the threads' meetings between the stages.
int64_t count_parts(const AttentionCall& call, int64_t blocks) {
  constexpr int64_t LEAST_PART_KEY_VALUES = 16 << 10;
  int64_t longest = 0;
  for (int64_t i = 0; i < blocks; i++) {
    longest = std::max<int64_t>(longest, call.blocks[i].length);
  }
  const int64_t seen = std::min(longest, call.behind + 1 + call.ahead);
  return std::min(thread_count() / (blocks * call.kv_heads), seen * call.head_dim / LEAST_PART_KEY_VALUES);
}

template <class T>
void run_attention(const AttentionCall& call) {
  const int64_t blocks = count_records(call.blocks, call.max_blocks);
  if (blocks == 0) {
    return;
  }
  const int64_t tasks = blocks * call.kv_heads;
  if (call.stores) {
    parallel_for(tasks, [&](int64_t task) { rotate_and_store<T>(call, call.blocks[task % blocks], task / blocks); });
  }
  const int64_t parts = count_parts(call, blocks);
  if (parts > 1) {
    attend_in_parts<T>(call, blocks, parts);
  } else {
    parallel_for(tasks, [&](int64_t task) { attend<T>(call, call.blocks[task % blocks], task / blocks); });
  }
}

}  // namespace

void attention(const AttentionCall* call) {
  if (call->dtype == FP8) {
    run_attention<Fp8>(*call);
  } else {
    with_float_type(call->dtype, [&]<class T>(T) { run_attention<T>(*call); });
  }
}
