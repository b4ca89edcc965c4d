// Sampling, as reference.py defines it, without sorting the vocabulary.
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "cache_lines.h"
#include "threads.h"
#include "vector_math.h"

namespace {

// Returns the highest of logits [begin, end), and sets some lane of `nans` if any of them is NaN.
INLINE float highest(const float* logits, int64_t begin, int64_t end, IntVec& nans) {
  Vec best = splat(-INFINITY);
  int64_t i = begin;
  for (; i + LANES <= end; i += LANES) {
    const Vec values = load(logits + i);
    best = larger(best, values);
    nans |= values != values;
  }
  for (; i < end; i++) {
    best = larger(best, splat(logits[i]));
    nans[0] |= std::isnan(logits[i]);
  }
  return max_lanes(best);
}

// Returns the first index of the maximum, or NO_TOKEN if there is a NaN or no finite maximum.
int32_t greedy(const float* logits, int64_t width) {
  constexpr int64_t PIECE = 32 * LANES;  // Only the best piece is read a second time.
  IntVec nans{};
  float best = -INFINITY;
  int64_t best_piece = 0;
  for (int64_t piece = 0; piece < width; piece += PIECE) {
    const float top = highest(logits, piece, std::min(width, piece + PIECE), nans);
    if (top > best) {
      best = top;
      best_piece = piece;
    }
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (nans[lane]) {
      return NO_TOKEN;
    }
  }
  if (!std::isfinite(best)) {
    return NO_TOKEN;
  }
  return std::find(logits + best_piece, logits + width, best) - logits;
}

constexpr int BUCKETS = 1024;

// The bucket of a histogram of values that are at most 0. The largest values come first.
int bucket_of(float value) {
  constexpr float BUCKETS_PER_UNIT = 16;
  return (int)std::min(BUCKETS - 1.0f, -value * BUCKETS_PER_UNIT);
}

// Going down from the largest value to `floor`, returns the value at which the weights first add up to enough(total).
// A histogram finds the neighbourhood, and only that is sorted. Without `weights`, each value counts as 1.
template <class Enough>
float cutoff(const float* values, const float* weights, int64_t width, float floor, Enough enough) {
  const auto weight_of = [&](int64_t i) { return weights ? weights[i] : 1; };
  double sums[BUCKETS] = {};
  for (int64_t i = 0; i < width; i++) {
    if (values[i] >= floor) {
      sums[bucket_of(values[i])] += weight_of(i);
    }
  }

  double needed = enough(std::accumulate(sums, sums + BUCKETS, 0.0));
  int bucket = 0;
  while (bucket < BUCKETS - 1 && sums[bucket] < needed) {
    needed -= sums[bucket];
    bucket++;
  }

  std::vector<std::pair<float, float>> nearby;
  for (int64_t i = 0; i < width; i++) {
    if (values[i] >= floor && bucket_of(values[i]) == bucket) {
      nearby.emplace_back(values[i], weight_of(i));
    }
  }
  std::sort(nearby.begin(), nearby.end(), std::greater());
  for (const auto& [value, weight] : nearby) {
    needed -= weight;
    if (needed <= 0) {
      return value;
    }
  }
  return floor;
}

// Returns the least of `scaled` that survives top-k, then top-p, then min-p. `shares` is scratch memory.
float lowest_kept(const float* scaled, float* shares, int64_t width, const DrawFloats& limits, uint32_t top_k) {
  float floor = -INFINITY;
  if (top_k > 0) {
    floor = cutoff(scaled, nullptr, width, floor, [&](double) { return top_k; });
  }
  if (limits.top_p < 1) {
    for (int64_t i = 0; i < width; i += LANES) {
      store(shares + i, exp(load(scaled + i)));
    }
    floor = cutoff(scaled, shares, width, floor, [&](double total) { return total * limits.top_p; });
  }
  return std::max(floor, limits.log_min_p);
}

// A 32-bit hash, with MurmurHash3's finalising constants.
uint32_t mix(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

uint32_t random_bits(const DrawIntegers& draw, uint32_t token) { return mix(mix(token ^ draw.key[0]) ^ draw.key[1]); }

float gumbel_noise(uint32_t bits) {
  constexpr int UNIFORM_BITS = 23;
  const float uniform = ((bits >> (32 - UNIFORM_BITS)) + 0.5f) / (1 << UNIFORM_BITS);
  return -std::log(-std::log(uniform));
}

// A bound on gumbel_noise that needs no logarithm. The noise is below -log(1 - uniform), which the leading ones bound.
float most_noise(uint32_t bits) {
  constexpr float ABOVE_LN2 = 0.7f;
  return (std::countl_one(bits) + 1) * ABOVE_LN2;
}

// The Gumbel-max trick over the tokens from `floor` up. `likeliest` is the token whose scaled logit is 0.
int32_t draw_token(const float* scaled, int64_t width, float floor, const DrawIntegers& draw, int32_t likeliest) {
  int32_t token = likeliest;
  float best = gumbel_noise(random_bits(draw, likeliest));
  for (int64_t i = 0; i < width; i++) {
    if (scaled[i] < floor) {
      continue;
    }
    const uint32_t bits = random_bits(draw, i);
    if (scaled[i] + most_noise(bits) < best) {
      continue;
    }
    const float noisy = scaled[i] + gumbel_noise(bits);
    if (noisy > best) {
      best = noisy;
      token = i;
    }
  }
  return token;
}

int32_t sample_row(const SampleCall& call, int64_t row) {
  const DrawFloats floats = call.floats[row];
  const DrawIntegers integers = call.integers[row];
  const float* logits = row_of(call.logits, row);
  const int64_t width = call.logits.width;
  const int32_t likeliest = greedy(logits, width);
  if (likeliest == NO_TOKEN || floats.inverse_temperature == 0) {
    return likeliest;
  }

  static thread_local Scratch<float> scratch;
  const int64_t padded = round_up(width, LANES);
  float* scaled = scratch.get(2 * padded);
  float* shares = scaled + padded;
  const float top = logits[likeliest];
  for (int64_t i = 0; i < width; i++) {
    scaled[i] = (logits[i] - top) * floats.inverse_temperature;
  }
  const float floor = lowest_kept(scaled, shares, width, floats, integers.top_k);
  return draw_token(scaled, width, floor, integers, likeliest);
}

}  // namespace

void sample(const SampleCall* call) {
  parallel_for(call->count, [&](int64_t row) { call->tokens[row] = sample_row(*call, row); });
}
