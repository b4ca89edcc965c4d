// The driver of the integer products, which is the same for every instruction set.
//
// A task goes along its band a chunk at a time. The first token unpacks the chunk as it multiplies, which is all that
// a lone token needs. The others follow in tiles, and read what it has left unpacked.
#include "integer_product.h"

#include "tile.h"

namespace {

constexpr int64_t MOST_TASK_ROWS = 64;

// How far ahead of its use a weight is fetched, if each is used only once.
constexpr int64_t LEAD_BYTES = 2048;

// Some tokens by one band.
struct Task {
  const LinearCall& call;
  const RoundedInputs& inputs;
  int64_t first_row;
  int rows;
  int64_t band;
  Memory to_fetch;
};

template <class Code>
Fetches fetches_of(const Task& task) {
  const BlockMatrix& matrix = task.call.blocks;
  constexpr int64_t BLOCK_BYTES = Code::BITS * sizeof(Plane);
  const char* values = (const char*)ChunkPlace{.band = task.band, .chunk = 0}.planes(matrix, Code::BITS);
  const int64_t lead = task.rows == 1 ? LEAD_BYTES : CHUNK_BLOCKS * BLOCK_BYTES + LEAD_BYTES;
  return {
      .weights = {.at = values + lead, .step = ceil_div(BLOCK_BYTES, task.rows)},
      .adapters = {.at = task.to_fetch.start, .step = ceil_div(task.to_fetch.bytes, task.rows * matrix.blocks)},
  };
}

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

template <class Code>
void multiply_band(const Task& task, const Code& code, Totals* totals) {
  constexpr int SPANS = Code::SPANS;
  const BlockMatrix& matrix = task.call.blocks;
  ChunkFactors factors(matrix);
  Plane kept[CHUNK_BLOCKS * BLOCK_QUADS];
  Fetches fetches = fetches_of<Code>(task);

  for (int64_t chunk = 0; chunk * CHUNK_BLOCKS < matrix.blocks; chunk++) {
    const ChunkPlace place{.band = task.band, .chunk = chunk};
    const int blocks = place.blocks(matrix);
    const Plane* planes = place.planes(matrix, Code::BITS);
    const RoundedBlock* x = task.inputs.blocks(chunk, task.first_row);
    factors.read<Code>(place);

    if (task.rows == 1) {
      const Packed<Code, /*KEEPS=*/false> packed{code, planes, nullptr};
      integer_tile<1, SPANS>(x, packed, factors, blocks, totals, fetches);
      add_remainders<SPANS>(task, chunk, packed, factors, totals);
      continue;
    }
    const Packed<Code, /*KEEPS=*/true> packed{code, planes, kept};
    const Unpacked<Code::NARROW> unpacked{kept};
    integer_tile<1, SPANS>(x, packed, factors, blocks, totals, fetches);
    for (int row = 1; row < task.rows; row += INTEGER_ROWS) {
      with_rows<INTEGER_ROWS>(std::min(INTEGER_ROWS, task.rows - row), [&]<int ROWS>() {
        integer_tile<ROWS, SPANS>(x + row * CHUNK_BLOCKS, unpacked, factors, blocks, totals + row, fetches);
      });
    }
    add_remainders<SPANS>(task, chunk, unpacked, factors, totals);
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
  multiply_band(task, code, totals);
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
