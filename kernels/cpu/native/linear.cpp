// A linear layer with its adapters. The base product comes first, then every shrink, then every expand.
#include "adapter.h"
#include "product.h"

namespace {

constexpr int64_t TASK_PANELS = 4;
constexpr int64_t INPUT_BYTES = 256 << 10;  // of activations in a task, to stay in the L2 cache
constexpr int64_t VECTOR_GROUP = 16;        // adapter vectors that are read together
constexpr int64_t EXPAND_COLUMNS = 256;

template <class T>
struct RankVectors {
  const T* const* vectors;
  int64_t count;
  static constexpr int64_t stride = 0;

  int64_t spans() const { return count; }
  static constexpr int64_t length(int64_t) { return 1; }
  const T* at(int64_t span, int64_t panel) const { return vectors[span] + panel * PANEL; }
};

// One tile of tokens on one part of the layer.
struct Update {
  Tile tile;
  Entry entry;
  int64_t column, width;  // the part's place in the output
  int64_t shrunk;         // where its [tokens, rank] values are
};

// Ranks [begin, end) of an update's shrink, or those columns of its expand.
struct Task { int64_t update, begin, end; };

// Where one adapter's factors for this layer are.
struct Extent { int64_t slot, address, lines; };

struct AdapterWork {
  std::vector<Update> updates;
  std::vector<Extent> extents;
  std::vector<Task> shrinks, expands;
  Scratch<float> scratch;
  float* shrunk = nullptr;

  void list(const LinearCall& call) {
    updates.clear(), extents.clear(), shrinks.clear(), expands.clear();
    const Segments& segments = call.segments;
    int64_t values = 0;
    for (const Tile* tile = segments.tiles; tile < segments.tiles + segments.max_tiles && tile->count; tile++) {
      for (int64_t part = 0, column = 0; part < 3 && call.widths[part]; column += call.widths[part++]) {
        const Entry& entry = segments.entry(tile->slot, call.first_part + part);
        if (!(entry.rank | entry.dense | entry.gain | entry.shift)) continue;
        updates.push_back({*tile, entry, column, call.widths[part], values});
        values += round_up(tile->count * entry.rank, 16);
        if (!entry.rank) continue;
        if (extents.empty() || extents.back().slot != tile->slot) extents.push_back({tile->slot, entry.a, 0});
        Extent& extent = extents.back();
        extent.lines = std::max(extent.lines, entry.b + entry.rank * ceil_div(call.widths[part], LINE) - extent.address);
      }
    }
    shrunk = scratch.get(values);
    // Long runs of memory read fastest, so updates are split only when there are too few to go round.
    const bool plenty = (int64_t)updates.size() >= 4 * thread_count();
    for (int64_t index = 0; index < (int64_t)updates.size(); index++) {
      const Update& update = updates[index];
      split(shrinks, index, update.entry.rank, plenty ? VECTOR_GROUP : VECTOR_GROUP / 2);
      split(expands, index, update.width, plenty && !update.entry.dense ? 8 * EXPAND_COLUMNS : EXPAND_COLUMNS);
    }
  }

  static void split(std::vector<Task>& tasks, int64_t update, int64_t total, int64_t size) {
    for (int64_t begin = 0; begin < total; begin += size) tasks.push_back({update, begin, std::min(total, begin + size)});
  }
};

template <class T>
struct PackedWeight {
  const LinearCall& call;
  const std::vector<Extent>& extents;  // to fetch meanwhile, so that their time in memory hides behind arithmetic
  int64_t inputs = call.x.width, panel_bytes = inputs * PANEL * sizeof(T);
  static constexpr int64_t stride = PANEL;

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return inputs; }
  const T* at(int64_t, int64_t panel) const { return static_cast<const T*>(call.weight) + panel * inputs * PANEL; }

  // One pass reads just ahead of itself. Several passes fetch the next panels between them.
  Lookahead lookahead(int64_t panel, int64_t panels, int64_t passes) const {
    constexpr int64_t PAIR_BYTES = 2 * PANEL * sizeof(T);
    const Stream idle{(const char*)at(0, panel), 0};
    if (passes == 1) return {{idle.at + 1024, PAIR_BYTES}, idle, panel_bytes};
    const Stream next{(const char*)at(0, panel + panels), ceil_div(PAIR_BYTES, passes)};
    return {next, extents.empty() ? idle : share_of_adapters(panel / panels, panels, passes), panel_bytes};
  }

  // The groups of panels take turns. A fetch that runs past the end of a page is only wasted.
  Stream share_of_adapters(int64_t turn, int64_t panels, int64_t passes) const {
    const int64_t turns = ceil_div(call.y.width, PANEL * panels), count = extents.size(), which = turn * count / turns;
    const int64_t first = ceil_div(which * turns, count), mine = ceil_div((which + 1) * turns, count) - first;
    const Extent& extent = extents[which];
    Stream stream;
    with_dtype(call.segments.dtype, [&]<class A>(A) {
      const Adapter<A> adapter(call.segments, extent.slot);
      stream.at = (const char*)adapter.line(extent.address + extent.lines * (turn - first) / mine);
      stream.step = std::min<int64_t>(64, ceil_div(2 * extent.lines * LINE * sizeof(A), mine * passes * inputs));
    });
    return stream;
  }
};

template <class T>
void multiply_base(const LinearCall& call, const std::vector<Extent>& to_fetch, int64_t row, int64_t rows, int64_t panel) {
  const int64_t panels = std::min(TASK_PANELS, ceil_div(call.y.width, PANEL) - panel), column = panel * PANEL;
  const PackedWeight<T> weight{call, to_fetch};
  panel_product(call.x.row(row), call.x.stride, rows, weight, panel, panels, call.y.row(row) + column, call.y.stride);
  if (!call.bias) return;
  for (int64_t r = row; r < row + rows; r++) {
    for (int64_t c = column; c < std::min(call.y.width, column + panels * PANEL); c++) call.y.row(r)[c] += call.bias[c];
  }
}

// out[tokens, end - begin] = scale * x · (vectors [begin, end) of the matrix at `address`)^T
template <class T>
void project(const LinearCall& call, const Tile& tile, int64_t address, int64_t begin, int64_t end, float scale,
             float* out, int64_t out_stride) {
  const Adapter<T> adapter(call.segments, tile.slot);
  const int64_t length = ceil_div(call.x.width, LINE);
  for (int64_t at = begin; at < end; at += VECTOR_GROUP) {
    const int64_t count = std::min(VECTOR_GROUP, end - at);
    const T* vectors[VECTOR_GROUP];
    adapter.runs(address + at * length, length, length, count, vectors);
    dot_product(call.x.row(tile.first), call.x.stride, tile.count, call.x.width, vectors, count, scale,
                out + at - begin, out_stride);
  }
}

template <class T>
void expand(const LinearCall& call, const Update& update, const float* shrunk, int64_t begin, int64_t end) {
  const Tile& tile = update.tile;
  const Entry& entry = update.entry;
  const Adapter<T> adapter(call.segments, tile.slot);
  alignas(64) float sums[TILE_TOKENS][EXPAND_COLUMNS];
  // Replaces each output vector y of columns [from, to) by change(y, token, column).
  const auto revise = [&](int64_t from, int64_t to, auto change) {
    for (int64_t token = 0; token < tile.count; token++) {
      float* y = call.y.row(tile.first + token) + update.column;
      for (int64_t c = from; c < to; c += LANES) store_some(y + c, change(load_some(y + c, to - c), token, c), to - c);
    }
  };
  const auto add_in_pieces = [&](auto compute) {
    for (int64_t from = begin; from < end; from += EXPAND_COLUMNS) {
      const int64_t to = std::min(end, from + EXPAND_COLUMNS);
      compute(from, to);
      revise(from, to, [&](Vec y, int64_t token, int64_t c) { return y + load(&sums[token][c - from]); });
    }
  };

  const int64_t stride = ceil_div(update.width, LINE), length = ceil_div(end - begin, LINE);
  for (int64_t rank = 0; rank < entry.rank; rank += VECTOR_GROUP) {
    const T* vectors[VECTOR_GROUP];
    const RankVectors<T> b{vectors, std::min(VECTOR_GROUP, entry.rank - rank)};
    adapter.runs(entry.b + rank * stride + begin / LINE, stride, length, b.count, vectors);
    add_in_pieces([&](int64_t from, int64_t to) {
      panel_product(shrunk + rank, entry.rank, tile.count, b, (from - begin) / PANEL, ceil_div(to - from, PANEL),
                    sums[0], EXPAND_COLUMNS);
    });
  }
  if (entry.dense) {
    add_in_pieces([&](int64_t from, int64_t to) { project<T>(call, tile, entry.dense, from, to, 1, sums[0], EXPAND_COLUMNS); });
  }
  if (entry.gain) revise(begin, end, [&](Vec y, int64_t, int64_t c) { return y + y * adapter.values(entry.gain, c); });
  if (entry.shift) revise(begin, end, [&](Vec y, int64_t, int64_t c) { return y + adapter.values(entry.shift, c); });
}

}  // namespace

EXPORT void linear(const LinearCall* arguments) {
  const LinearCall& call = *arguments;
  static AdapterWork work;
  work.list(call);

  const int64_t tokens = *call.segments.token_count;
  const int64_t row_limit = std::max<int64_t>(6, INPUT_BYTES / 4 / call.x.width / MAX_ROWS) * MAX_ROWS;
  const int64_t block_rows = round_up(ceil_div(tokens, ceil_div(tokens, row_limit)), MAX_ROWS);
  const int64_t groups = ceil_div(call.y.width, TASK_PANELS * PANEL);
  static const std::vector<Extent> nothing;
  parallel_for(ceil_div(tokens, block_rows) * groups, [&](int64_t index) {
    const int64_t row = index / groups * block_rows, rows = std::min(block_rows, tokens - row);
    with_dtype(call.dtype, [&]<class T>(T) {
      multiply_base<T>(call, rows == tokens ? work.extents : nothing, row, rows, index % groups * TASK_PANELS);
    });
  });
  parallel_for(work.shrinks.size(), [&](int64_t index) {
    const Task& task = work.shrinks[index];
    const Update& update = work.updates[task.update];
    with_dtype(call.segments.dtype, [&]<class T>(T) {
      project<T>(call, update.tile, update.entry.a, task.begin, task.end, update.entry.scale,
                 work.shrunk + update.shrunk + task.begin, update.entry.rank);
    });
  });
  parallel_for(work.expands.size(), [&](int64_t index) {
    const Task& task = work.expands[index];
    const Update& update = work.updates[task.update];
    with_dtype(call.segments.dtype, [&]<class T>(T) {
      expand<T>(call, update, work.shrunk + update.shrunk, task.begin, task.end);
    });
  });
}
