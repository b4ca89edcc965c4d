// A layer of routed experts. Each expert runs as three linear layers over the tokens that chose it, with their adapters.
//
// When there are experts enough, each is one task, and its activations never leave its core's cache. Otherwise they
// take turns, and all threads share each product. A token's result has the same bits either way.
#include "routing.h"
#include "vector_math.h"

namespace {

constexpr int64_t MOST_PIECE_TOKENS = 128;
constexpr int64_t PIECES_PER_THREAD = 4;

// Some of the tokens that chose one expert.
struct Piece {
  int64_t expert;
  int64_t first;  // among the sorted tokens
  int32_t tokens;
};

void cut_pieces(const Routes& routes, int64_t experts, std::vector<Piece>& pieces) {
  pieces.clear();
  for (int64_t expert = 0; expert < experts; expert++) {
    const int64_t first = routes.first_of(expert);
    const int64_t tokens = routes.first_of(expert + 1) - first;
    const int64_t count = ceil_div(tokens, MOST_PIECE_TOKENS);
    for (int64_t piece = 0; piece < count; piece++) {
      const int64_t begin = tokens * piece / count;
      const int64_t end = tokens * (piece + 1) / count;
      pieces.push_back({.expert = expert, .first = first + begin, .tokens = int32_t(end - begin)});
    }
  }
}

// The sort keeps the tokens' order, so those of one adapter are still neighbours.
void cut_tiles(const int32_t* slots, const int32_t* tokens, int32_t count, std::vector<TokenTile>& tiles) {
  tiles.clear();
  for (int32_t row = 0; row < count; row++) {
    const int32_t slot = slots[tokens[row]];
    if (slot == 0) {
      continue;
    }
    const bool continues_run = row > 0 && slots[tokens[row - 1]] == slot;
    if (continues_run && tiles.back().tokens < TILE_TOKENS) {
      tiles.back().tokens++;
    } else {
      tiles.push_back({.first = row, .tokens = 1, .slot = slot});
    }
  }
}

INLINE Vec clamped_activation(Vec gate, Vec up, float limit, float sharpness) {
  gate = gate > limit ? splat(limit) : gate;
  up = up > limit ? splat(limit) : up;
  up = up < -limit ? splat(-limit) : up;
  return (up + 1) * gate * sigmoid(sharpness * gate);
}

// The result replaces `gate`.
void activate_row(const MixtureCall& call, float* gate, const float* up, int64_t width) {
  for (int64_t column = 0; column < width; column += LANES) {
    const int64_t rest = width - column;
    const Vec gates = load_some(gate + column, rest);
    const Vec ups = load_some(up + column, rest);
    const Vec result = call.limit ? clamped_activation(gates, ups, call.limit, call.sharpness) : silu(gates) * ups;
    store_some(gate + column, result, rest);
  }
}

Matrix rows_in(Scratch<float>& scratch, int64_t rows, int64_t width) {
  const int64_t stride = odd_stride(width);
  return {.data = scratch.get(rows * stride), .stride = stride, .width = width};
}

// Writes the piece's rows of `outputs`.
void run_expert(const MixtureCall& call, const Routes& routes, const Piece& piece, const Matrix& outputs) {
  static thread_local Scratch<float> x_scratch, gate_scratch, up_scratch;
  static thread_local std::vector<TokenTile> tiles;
  const int64_t inner_size = call.gate.products[piece.expert].widths[0];
  const Matrix x = rows_in(x_scratch, piece.tokens, call.x.width);
  const Matrix gate = rows_in(gate_scratch, piece.tokens, inner_size);
  const Matrix up = rows_in(up_scratch, piece.tokens, inner_size);
  const Matrix y{.data = row_of(outputs, piece.first), .stride = outputs.stride, .width = outputs.width};

  const int32_t* tokens = routes.sorted_tokens() + piece.first;
  cut_tiles(call.segments.slots, tokens, piece.tokens, tiles);
  const Segments segments{
      .token_count = &piece.tokens,
      .slots = nullptr,
      .tiles = tiles.data(),
      .max_tiles = std::ssize(tiles),
      .pool = call.segments.pool,
  };
  const auto multiply = [&](const Stack& stack, const Matrix& from, const Matrix& to) {
    LinearCall product = stack.products[piece.expert];
    product.x = from;
    product.y = to;
    product.segments = segments;
    linear(&product);
  };

  for_each_token(piece.tokens,
                 [&](int64_t row) { std::copy_n(row_of(call.x, tokens[row]), x.width, row_of(x, row)); });
  multiply(call.gate, x, gate);
  multiply(call.up, x, up);
  for_each_token(piece.tokens,
                 [&](int64_t row) { activate_row(call, row_of(gate, row), row_of(up, row), inner_size); });
  multiply(call.down, gate, y);
}

// A token's experts are added in the order of its choices, whichever finished first.
void combine(const MixtureCall& call, const Routes& routes, const Matrix& outputs, int64_t token) {
  float* y = row_of(call.y, token);
  std::fill_n(y, round_up(call.y.width, LANES), 0.0f);
  for (const Choice& choice : routes.choices_of(token)) {
    if (choice.place == ELSEWHERE) {
      continue;
    }
    const float* output = row_of(outputs, choice.place);
    for (int64_t column = 0; column < call.y.width; column += LANES) {
      store(y + column, load(y + column) + choice.weight * load_some(output + column, call.y.width - column));
    }
  }
}

}  // namespace

void mix_experts(const MixtureCall* call) {
  static Routes routes;
  static std::vector<Piece> pieces;
  static Scratch<float> scratch;
  const int64_t experts = call->gate.count;
  routes.plan(*call);
  cut_pieces(routes, experts, pieces);
  const Matrix outputs = rows_in(scratch, routes.first_of(experts), call->y.width);

  if (std::ssize(pieces) >= PIECES_PER_THREAD * thread_count()) {
    parallel_for(pieces.size(), [&](int64_t index) { run_expert(*call, routes, pieces[index], outputs); });
  } else {
    for (const Piece& piece : pieces) {
      run_expert(*call, routes, piece, outputs);
    }
  }
  for_each_token(*call->segments.token_count, [&](int64_t token) { combine(*call, routes, outputs, token); });
}
