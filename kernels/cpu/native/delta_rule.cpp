// The gated delta rule, which interface.py defines. A task is one value head of one span.
//
// A head's state is its matrix, as [strips, key_dim, STRIP], and then its kept guesses. The columns of the matrix do
// not affect each other, so one strip of them stays in the L1 cache while a block of tokens goes by. Each token makes
// one pass over the strip. Its arithmetic is the same wherever a block or a span begins, so chunking changes no bit.
#include <span>

#include "adapter.h"
#include "products/tile.h"
#include "spans.h"
#include "threads.h"

namespace {

constexpr int STRIP_VECS = 4;
constexpr int64_t STRIP = STRIP_VECS * LANES;  // columns
constexpr int64_t BLOCK_TOKENS = 8;            // Their queries and keys share the L1 cache with a strip.

static_assert(WIDEST_STRIP % STRIP == 0);

// What the recurrence needs of one token, for one head.
struct Token {
  const float* query;
  const float* key;
  const float* value;
  float decay;  // exp(g)
  float beta;
  float* output;  // or null, for a guess that has given its output already
};

// One row of a strip.
using Columns = Vec[STRIP_VECS];

// Decoding waits on memory, so the first two passes over a strip each fetch half of the next, a piece with each row.
INLINE void fetch_piece_of_next(const float* strip, int64_t key_dim, int64_t piece) {
  constexpr int64_t PIECE = STRIP / 2;
  prefetch(strip + key_dim * STRIP + piece * PIECE, PIECE * sizeof(float));
}

// recalled = strip^T key
TILE_FUNCTION void recall(const float* strip, int64_t key_dim, const float* key, Columns& recalled) {
  Columns sums{};
  for (int64_t i = 0; i < key_dim; i++) {
    fetch_piece_of_next(strip, key_dim, i);
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
      add_product(sums[v], load(strip + i * STRIP + v * LANES), splat(key[i]));
    }
  }
  std::copy_n(sums, STRIP_VECS, recalled);
}

// Takes one token into a strip, whose first column is `column` of `value_dim`. `from` may be `to`.
// `recalled` comes as what the token's key recalls, and leaves as what `next_key` recalls from the new strip.
template <bool FETCHES>
TILE_FUNCTION void take_in(const float* from, float* to, int64_t key_dim, int64_t column, int64_t value_dim,
                           const Token& token, const float* next_key, Columns& recalled) {
  const float* query = token.query;
  const float* key = token.key;
  const Vec decay = splat(token.decay);
  Columns corrections;
  UNROLL for (int v = 0; v < STRIP_VECS; v++) {
    const int64_t at = column + v * LANES;
    Vec error = load_some(token.value + at, value_dim - at);
    add_product(error, -decay, recalled[v]);
    corrections[v] = error * token.beta;
  }

  Columns outputs{};
  Columns sums{};
  for (int64_t i = 0; i < key_dim; i++) {
    if constexpr (FETCHES) {
      fetch_piece_of_next(from, key_dim, key_dim + i);
    }
    const Vec key_value = splat(key[i]);
    const Vec query_value = splat(query[i]);
    const Vec next_key_value = splat(next_key[i]);
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
      // The decay is in the fused product: rounded by itself, it would often be a subnormal number, which is slow.
      Vec cell = key_value * corrections[v];
      add_product(cell, decay, load(from + i * STRIP + v * LANES));
      store(to + i * STRIP + v * LANES, cell);
      add_product(outputs[v], cell, query_value);
      add_product(sums[v], cell, next_key_value);
    }
  }

  UNROLL for (int v = 0; v < STRIP_VECS; v++) {
    const int64_t at = column + v * LANES;
    recalled[v] = sums[v];
    if (token.output && at < value_dim) {
      store_some(token.output + at, outputs[v], value_dim - at);
    }
  }
}

// Writes `head` to `to` at the given length.
void normalise(const float* head, int64_t dim, float length, float* to) {
  constexpr float LENGTH_EPS = 1e-6f;
  Vec squares{};
  for (int64_t i = 0; i < dim; i += LANES) {
    const Vec values = load_some(head + i, dim - i);
    add_product(squares, values, values);
  }
  const float factor = length / std::sqrt(sum_lanes(squares) + LENGTH_EPS);
  for (int64_t i = 0; i < dim; i += LANES) {
    store_some(to + i, load_some(head + i, dim - i) * factor, dim - i);
  }
}

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::fabs(x))); }

// Returns one head's value of a vector, with the change that the adapter in `slot` makes.
float adapted(const float* vector, int64_t head, const Pool& pool, int slot, int64_t module) {
  float value = vector[head];
  const int64_t dense = entry_of(pool, slot, module).dense;
  if (dense) {
    with_float_type(pool.dtype, [&]<class T>(T) {
      const int64_t lane = head % LANES;
      value += Adapter<T>(pool, slot).values(dense, head - lane)[lane];
    });
  }
  return value;
}

class HeadTask {
 public:
  HeadTask(const DeltaRuleCall& call, const RowSpan& span, int64_t head)
      : call_(call),
        span_(span),
        head_(head),
        matrix_size_(call.key_dim * round_up(call.value_dim, STRIP)),
        matrix_(state_of(call, span) + head * call.head_stride) {
    const Pool& pool = call.segments.pool;
    const int slot = call.segments.slots[span.first];
    decay_rate_ = std::exp(adapted(call.decay_log, head, pool, slot, call.decay_module));
    step_bias_ = adapted(call.step_bias, head, pool, slot, call.step_bias_module);
  }

  void run() const {
    if (span_.position == 0) {
      std::fill_n(matrix_, matrix_size_, 0.0f);
    }
    if (span_.accepted > 0) {
      advance(matrix_, matrix_, accepted_guesses());
    }

    const int64_t certain = span_.tokens - span_.drafted;
    for (int64_t begin = 0; begin < certain; begin += BLOCK_TOKENS) {
      advance(matrix_, matrix_, prepare(begin, std::min(certain, begin + BLOCK_TOKENS)));
    }

    if (span_.drafted > 0) {
      static thread_local Scratch<float> scratch;
      const std::span<const Token> guesses = prepare(certain, span_.tokens);
      advance(matrix_, scratch.get(matrix_size_), guesses);
      keep(guesses);
    }
  }

 private:
  // Writes to `to` what the matrix `from` becomes after `tokens`.
  void advance(const float* from, float* to, std::span<const Token> tokens) const {
    const int64_t key_dim = call_.key_dim;
    const int64_t last = std::ssize(tokens) - 1;
    const auto key_after = [&](int64_t index) { return tokens[std::min(index + 1, last)].key; };
    for (int64_t column = 0; column < call_.value_dim; column += STRIP) {
      const float* old_strip = from + column * key_dim;
      float* strip = to + column * key_dim;
      Columns recalled;
      recall(old_strip, key_dim, tokens[0].key, recalled);
      take_in</*FETCHES=*/true>(old_strip, strip, key_dim, column, call_.value_dim, tokens[0], key_after(0), recalled);
      for (int64_t i = 1; i <= last; i++) {
        take_in</*FETCHES=*/false>(strip, strip, key_dim, column, call_.value_dim, tokens[i], key_after(i), recalled);
      }
    }
  }

  // Returns the span's tokens [begin, end). They last until this thread's next call.
  std::span<const Token> prepare(int64_t begin, int64_t end) const {
    const int64_t key_dim = call_.key_dim;
    const int64_t key_head = head_ / (call_.value_heads / call_.key_heads);
    const int64_t query_column = key_head * key_dim;
    const int64_t key_column = query_column + call_.key_heads * key_dim;
    const int64_t value_column = 2 * call_.key_heads * key_dim + head_ * call_.value_dim;
    const float query_length = 1 / std::sqrt((float)key_dim);
    const int64_t count = end - begin;

    static thread_local Scratch<Token> token_scratch;
    static thread_local Scratch<float> head_scratch;
    Token* tokens = token_scratch.get(count);
    float* heads = head_scratch.get(count * 2 * key_dim);
    for (int64_t i = 0; i < count; i++) {
      const int64_t token = span_.first + begin + i;
      const float* qkv = row_of(call_.qkv, token);
      if (end + i < span_.tokens) {
        const float* in_next_block = row_of(call_.qkv, token + count);
        prefetch(in_next_block + query_column, key_dim * sizeof(float));
        prefetch(in_next_block + key_column, key_dim * sizeof(float));
        prefetch(in_next_block + value_column, call_.value_dim * sizeof(float));
      }

      float* query = heads + i * 2 * key_dim;
      float* key = query + key_dim;
      normalise(qkv + query_column, key_dim, query_length, query);
      normalise(qkv + key_column, key_dim, /*length=*/1, key);
      const float b = row_of(call_.gates, token)[head_];
      const float a = row_of(call_.gates, token)[call_.value_heads + head_];
      tokens[i] = {
          .query = query,
          .key = key,
          .value = qkv + value_column,
          .decay = std::exp(-decay_rate_ * softplus(a + step_bias_)),
          .beta = 1 / (1 + std::exp(-b)),
          .output = row_of(call_.y, token) + head_ * call_.value_dim,
      };
    }
    return {tokens, tokens + count};
  }

  // Where the state keeps the parts of one guess.
  struct KeptGuess {
    float* key;
    float* value;
    float* decay;
    float* beta;
  };

  KeptGuess kept_guess(int64_t index) const {
    float* key = matrix_ + matrix_size_ + index * call_.guess_size;
    float* value = key + call_.key_dim;
    float* decay = value + call_.value_dim;
    return {.key = key, .value = value, .decay = decay, .beta = decay + 1};
  }

  void keep(std::span<const Token> guesses) const {
    for (int64_t i = 0; i < std::ssize(guesses); i++) {
      const KeptGuess kept = kept_guess(i);
      std::copy_n(guesses[i].key, call_.key_dim, kept.key);
      std::copy_n(guesses[i].value, call_.value_dim, kept.value);
      *kept.decay = guesses[i].decay;
      *kept.beta = guesses[i].beta;
    }
  }

  std::span<const Token> accepted_guesses() const {
    static thread_local Scratch<Token> scratch;
    Token* tokens = scratch.get(span_.accepted);
    for (int64_t i = 0; i < span_.accepted; i++) {
      const KeptGuess kept = kept_guess(i);
      tokens[i] = {
          .query = kept.key,  // Any vector will do.
          .key = kept.key,
          .value = kept.value,
          .decay = *kept.decay,
          .beta = *kept.beta,
          .output = nullptr,
      };
    }
    return {tokens, tokens + span_.accepted};
  }

  const DeltaRuleCall& call_;
  const RowSpan& span_;
  const int64_t head_;
  const int64_t matrix_size_;
  float* const matrix_;
  float decay_rate_;
  float step_bias_;
};

}  // namespace

void delta_rule(const DeltaRuleCall* call) {
  const int64_t heads = call->value_heads;
  parallel_for(count_spans(*call) * heads,
               [&](int64_t task) { HeadTask(*call, call->spans[task / heads], task % heads).run(); });
}
