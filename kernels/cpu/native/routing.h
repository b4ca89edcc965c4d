// Chooses each token's experts, and sorts the tokens by expert. reference_mixture.py defines the choice.
#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "cache_lines.h"
#include "threads.h"

// In place of an index, for an expert that another executor has.
constexpr int32_t ELSEWHERE = -1;

struct Choice {
  int32_t expert;  // in this executor's stacks
  int32_t place;   // among the sorted tokens
  float weight;
};

// One object serves every call, so that its vectors are allocated once.
class Routes {
 public:
  void plan(const MixtureCall& call) {
    const int64_t tokens = *call.segments.token_count;
    chosen_ = call.chosen;
    choices_.resize(tokens * chosen_);
    for_each_token(tokens, [&](int64_t token) { choose(call, row_of(call.logits, token), &choices_[token * chosen_]); });
    sort(call.gate.count);
  }

  std::span<const Choice> choices_of(int64_t token) const { return {&choices_[token * chosen_], size_t(chosen_)}; }

  // Each expert's tokens in turn, in the batch's order.
  const int32_t* sorted_tokens() const { return sorted_tokens_.data(); }

  // Where an expert's tokens start among them. The last expert's end where the next one's would start.
  int64_t first_of(int64_t expert) const { return firsts_[expert]; }

 private:
  static void score(const MixtureCall& call, const float* logits, float* scores) {
    const int64_t experts = call.logits.width;
    if (call.by_sigmoid) {
      std::transform(logits, logits + experts, scores, [](float logit) { return 1 / (1 + std::exp(-logit)); });
      return;
    }
    const float top = *std::max_element(logits, logits + experts);
    std::transform(logits, logits + experts, scores, [&](float logit) { return std::exp(logit - top); });
    const float total = std::accumulate(scores, scores + experts, 0.0f);
    std::transform(scores, scores + experts, scores, [&](float numerator) { return numerator / total; });
  }

  static void choose(const MixtureCall& call, const float* logits, Choice* choices) {
    static thread_local Scratch<float> scratch;
    const int64_t experts = call.logits.width;
    float* scores = scratch.get(2 * experts);
    float* preferences = scores + experts;
    score(call, logits, scores);
    for (int64_t expert = 0; expert < experts; expert++) {
      preferences[expert] = call.choice_bias ? scores[expert] + call.choice_bias[expert] : logits[expert];
    }

    float total = 0;
    for (int64_t index = 0; index < call.chosen; index++) {
      const int64_t best = std::max_element(preferences, preferences + experts) - preferences;
      preferences[best] = -INFINITY;
      const int64_t own = best - call.first_expert;
      const bool is_here = own >= 0 && own < call.gate.count;
      choices[index] = {.expert = is_here ? int32_t(own) : ELSEWHERE, .place = ELSEWHERE, .weight = scores[best]};
      total += scores[best];
    }
    const float factor = call.normalises ? call.scale / (total + call.eps) : call.scale;
    for (int64_t index = 0; index < call.chosen; index++) {
      choices[index].weight *= factor;
    }
  }

  // A counting sort.
  void sort(int64_t experts) {
    firsts_.assign(experts + 1, 0);
    for (const Choice& choice : choices_) {
      if (choice.expert != ELSEWHERE) {
        firsts_[choice.expert + 1]++;
      }
    }
    std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());

    next_places_ = firsts_;
    sorted_tokens_.resize(firsts_.back());
    for (int64_t index = 0; index < std::ssize(choices_); index++) {
      Choice& choice = choices_[index];
      if (choice.expert != ELSEWHERE) {
        choice.place = next_places_[choice.expert]++;
        sorted_tokens_[choice.place] = index / chosen_;
      }
    }
  }

  int64_t chosen_ = 0;
  std::vector<Choice> choices_;
  std::vector<int32_t> firsts_;
  std::vector<int32_t> next_places_;
  std::vector<int32_t> sorted_tokens_;
};
