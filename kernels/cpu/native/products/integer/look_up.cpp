// Widens chosen rows of a BlockMatrix, so that an embedding shares its memory with the head.
#include "../../threads.h"
#include "weights.h"

namespace {

template <class Code>
void widen_row(const BlockMatrix& matrix, const Code& code, int64_t row, float* out, int64_t width) {
  const int v = row % BAND / LANES;
  const int lane = row % LANES;
  ChunkFactors factors(matrix);
  for (int64_t first = 0; first < width; first += CHUNK) {
    const ChunkPlace place{.band = row / BAND, .chunk = first / CHUNK};
    const Planes planes = place.planes(matrix);
    const int columns = std::min<int64_t>(CHUNK, width - first);
    factors.read<Code>(place);

    for (int column = 0; column < columns; column += QUAD) {
      const int32_t quad = code.unpack(planes, column / BLOCK, column % BLOCK / QUAD, v)[lane];
      const float scale = factors.scales(column)[v][lane];
      const float offset = factors.has_offsets() ? factors.offsets(column)[v][lane] : 0;
      for (int i = 0; i < std::min(QUAD, columns - column); i++) {
        const int8_t value = (int8_t)(quad >> 8 * i) - Code::LIFT;
        out[first + column + i] = value * scale + offset;
      }
    }
  }
}

}  // namespace

void look_up_rows(const LookUpCall* call) {
  with_code(call->blocks, [&](const auto& code) {
    for_each_token(call->count, [&](int64_t token) {
      widen_row(call->blocks, code, call->ids[token], row_of(call->y, token), call->y.width);
    });
  });
}
