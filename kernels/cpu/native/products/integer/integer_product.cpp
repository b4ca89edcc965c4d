// The driver of the integer products, which is the same for every instruction set.
// A task goes along its band a chunk at a time.
#include "integer_product.h"

#include "tile.h"

namespace {

constexpr int64_t MOST_TASK_ROWS = 64;

// Some tokens by one band.
struct Task {
  const LinearCall& call;
  const RoundedInputs& inputs;
  int64_t first_row;
  int rows;
  int64_t band;
  Memory to_fetch;
};

template <int SPANS, class Values>
void add_remainders(const Task& task, int64_t chunk, const Values& values, const ChunkFactors& factors,
                    Totals* totals) {
  for (int row = 0; row < task.rows; row++) {
    const int64_t token = task.first_row + row;
    const unsigned refined = task.inputs.refined(chunk, token);
    if (refined != 0) {
      add_chosen_blocks<SPANS>(task.inputs.remainders(chunk, token), values, factors, refined, totals + row);
    }
  }
}

// A lone token is bound by memory. It unpacks each weight in a register, and fetches just ahead of itself.
template <class Code>
void multiply_lone_token(const Task& task, const Code& code, Totals* totals) {
  const BlockMatrix& matrix = task.call.blocks;
  ChunkFactors factors(matrix);
  for (int64_t chunk = 0; chunk * CHUNK_BLOCKS < matrix.blocks; chunk++) {
    const ChunkPlace place{.band = task.band, .chunk = chunk};
    const Streaming<Code> values{.code = code, .planes = place.planes(matrix)};
    factors.read<Code>(place);

    const RoundedBlock* x = task.inputs.blocks(chunk, task.first_row);
    lone_tile(x, values, factors, place.blocks(matrix), totals);
    add_remainders<Code::SPANS>(task, chunk, values, factors, totals);
  }
}

// Several tokens are bound by arithmetic. The first tile leaves a chunk unpacked for the others, and between them they
// fetch the next chunk.
template <class Code>
void multiply_tokens(const Task& task, const Code& code, Totals* totals) {
  constexpr int FIRST_ROWS = std::min(2, INTEGER_ROWS);
  const BlockMatrix& matrix = task.call.blocks;
  const int64_t tiles = 1 + ceil_div(task.rows - FIRST_ROWS, INTEGER_ROWS);
  const int planes_for_tile = ceil_div(Code::BITS, tiles);
  Stream adapters{.at = task.to_fetch.start, .step = ceil_div(task.to_fetch.bytes, task.rows * matrix.blocks)};
  ChunkFactors factors(matrix);
  Plane kept[CHUNK_BLOCKS * BLOCK_QUADS];

  for (int64_t chunk = 0; chunk * CHUNK_BLOCKS < matrix.blocks; chunk++) {
    const ChunkPlace place{.band = task.band, .chunk = chunk};
    const int blocks = place.blocks(matrix);
    const Planes planes = place.planes(matrix);
    const Unpacking<Code> unpacking{.code = code, .planes = planes, .kept = kept};
    const Unpacked<Code::NARROW> unpacked{kept};
    const Planes next_chunk{.start = planes.start + blocks, .stream_planes = planes.stream_planes};
    Fetches fetches{.next_chunk = next_chunk, .first_plane = 0, .end_plane = planes_for_tile, .adapters = adapters};
    factors.read<Code>(place);

    const RoundedBlock* x = task.inputs.blocks(chunk, task.first_row);
    integer_tile<FIRST_ROWS, Code::SPANS>(x, unpacking, factors, blocks, totals, fetches);
    for (int row = FIRST_ROWS; row < task.rows; row += INTEGER_ROWS) {
      fetches.first_plane = fetches.end_plane;
      fetches.end_plane = std::min(Code::BITS, fetches.end_plane + planes_for_tile);
      with_rows<INTEGER_ROWS>(std::min(INTEGER_ROWS, task.rows - row), [&]<int ROWS>() {
        integer_tile<ROWS, Code::SPANS>(x + row * CHUNK_BLOCKS, unpacked, factors, blocks, totals + row, fetches);
      });
    }
    add_remainders<Code::SPANS>(task, chunk, unpacked, factors, totals);
    adapters = fetches.adapters;
  }
}

void write_outputs(const Task& task, const Totals* totals) {
  const LinearCall& call = task.call;
  const int64_t first_column = task.band * BAND;
  for (int row = 0; row < task.rows; row++) {
    float* y = row_of(call.y, task.first_row + row);
    UNROLL for (int v = 0; v < BAND_VECS; v++) {
      const int64_t column = first_column + v * LANES;
      const int64_t rest = call.y.width - column;
      if (rest > 0) {
        const Vec bias = call.bias ? load_some(call.bias + column, rest) : Vec{};
        store(y + column, totals[row].vectors[v] + bias);
      }
    }
  }
}

template <class Code>
void run_task(const Task& task, const Code& code) {
  Totals totals[MOST_TASK_ROWS];
  std::fill_n(totals, task.rows, Totals{});
  if (task.rows == 1) {
    multiply_lone_token(task, code, totals);
  } else {
    multiply_tokens(task, code, totals);
  }
  write_outputs(task, totals);
}

InputForm input_form(const BlockMatrix& matrix) {
  InputForm form;
  with_code(matrix, [&]<class Code>(const Code&) {
    form = {.spans = Code::SPANS, .lift = Code::LIFT, .narrow = Code::NARROW};
  });
  return form;
}

}  // namespace

IntegerProduct::IntegerProduct(const LinearCall& call)
    : call_(call),
      tokens_(*call.segments.token_count),
      bands_(ceil_div(call.y.width, BAND)),
      task_rows_(ceil_div(tokens_, ceil_div(tokens_, MOST_TASK_ROWS))),
      inputs_(call, input_form(call.blocks)) {}

bool IntegerProduct::leaves_memory_idle() const {
  constexpr int64_t ROWS_THAT_OUTLAST_READING = 4;
  return tokens_ >= ROWS_THAT_OUTLAST_READING && tokens_ <= MOST_TASK_ROWS;
}

void IntegerProduct::run(int64_t index, Memory to_fetch) const {
  const int64_t first_row = index / bands_ * task_rows_;
  const Task task{
      .call = call_,
      .inputs = inputs_,
      .first_row = first_row,
      .rows = (int)std::min(task_rows_, tokens_ - first_row),
      .band = index % bands_,
      .to_fetch = to_fetch,
  };
  with_code(call_.blocks, [&](const auto& code) { run_task(task, code); });
}
