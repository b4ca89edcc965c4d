// Sampling, as reference.py defines it, without sorting the vocabulary.
#include <functional>

#include "calls.h"
#include "threads.h"

namespace {

constexpr int32_t NO_TOKEN = -1;

uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// The first index of the maximum, or NO_TOKEN.
int32_t greedy(const float* logits, int64_t width) {
  constexpr int64_t PIECE = 32 * LANES;
  IntVec nans{};
  float best = -INFINITY;
  int64_t best_piece = 0;
  for (int64_t piece = 0; piece < width; piece += PIECE) {
    const int64_t end = std::min(width, piece + PIECE);
    Vec local = splat(-INFINITY);
    int64_t i = piece;
    for (; i + LANES <= end; i += LANES) {
      const Vec values = load(logits + i);
      local = larger(local, values), nans |= values != values;
    }
    for (; i < end; i++) local = larger(local, splat(logits[i])), nans[0] |= logits[i] != logits[i];
    if (const float top = max_lanes(local); top > best) best = top, best_piece = piece;
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (nans[lane]) return NO_TOKEN;
  }
  return std::isfinite(best) ? std::find(logits + best_piece, logits + width, best) - logits : NO_TOKEN;
}

// Going down from the largest value to `floor`: the value at which the weights first add up to enough(total).
// A histogram finds the neighbourhood, and only that is sorted. Without `weights`, each value counts as 1.
template <class Enough>
float cutoff(const float* values, const float* weights, int64_t width, float floor, Enough enough) {
  constexpr int BUCKETS = 1024;
  const auto bucket_of = [](float value) { return (int)std::min(BUCKETS - 1.0f, -value * 16); };
  double sums[BUCKETS] = {}, total = 0;
  for (int64_t i = 0; i < width; i++) {
    if (values[i] >= floor) sums[bucket_of(values[i])] += weights ? weights[i] : 1;
  }
  for (double sum : sums) total += sum;
  double needed = enough(total);
  int bucket = 0;
  while (bucket < BUCKETS - 1 && sums[bucket] < needed) needed -= sums[bucket++];

  std::vector<std::pair<float, float>> nearby;
  for (int64_t i = 0; i < width; i++) {
    if (values[i] >= floor && bucket_of(values[i]) == bucket) nearby.emplace_back(values[i], weights ? weights[i] : 1);
  }
  std::sort(nearby.begin(), nearby.end(), std::greater());
  for (const auto& [value, weight] : nearby) {
    if ((needed -= weight) <= 0) return value;
  }
  return floor;
}

int32_t sample_row(const SampleCall& call, int64_t row) {
  const auto [inverse_temperature, top_p, log_min_p] = call.floats[row];
  const auto& integers = call.integers[row];
  const float* logits = call.logits.row(row);
  const int64_t width = call.logits.width, padded = round_up(width, LANES);
  int32_t token = greedy(logits, width);
  if (token == NO_TOKEN || inverse_temperature == 0) return token;

  static thread_local Scratch<float> scratch;
  float *scaled = scratch.get(2 * padded), *shares = scaled + padded, floor = -INFINITY;
  const float top = logits[token];
  for (int64_t i = 0; i < width; i++) scaled[i] = (logits[i] - top) * inverse_temperature;
  if (integers.top_k) floor = cutoff(scaled, nullptr, width, floor, [&](double) { return integers.top_k; });
  if (const float share = top_p; share < 1) {
    for (int64_t i = 0; i < width; i += LANES) store(shares + i, exp(load(scaled + i)));
    floor = cutoff(scaled, shares, width, floor, [&](double total) { return total * share; });
  }
  floor = std::max(floor, log_min_p);

  const auto bits_of = [&](uint32_t id) { return mix(mix(id ^ integers.key[0]) ^ integers.key[1]); };
  const auto noise_of = [](uint32_t bits) { return -std::log(-std::log(((bits >> 9) + 0.5f) * 0x1p-23f)); };
  float best = noise_of(bits_of(token));
  for (int64_t i = 0; i < width; i++) {
    if (scaled[i] < floor) continue;
    const uint32_t bits = bits_of(i);
    // The noise is below -log(1 - u), which the leading ones bound: most tokens need no logarithm.
    if (scaled[i] + (std::countl_one(bits) + 1) * 0.7f < best) continue;
    if (const float noisy = scaled[i] + noise_of(bits); noisy > best) best = noisy, token = i;
  }
  return token;
}

}  // namespace

EXPORT void sample(const SampleCall* call) {
  parallel_for(call->count, [&](int64_t row) { call->tokens[row] = sample_row(*call, row); });
}
