// The convolution before the delta rule, silu(conv(x)). Each row keeps its latest inputs in a ring: see interface.py.
//
// A task is some channels of one span. It alone reads and writes that part of the ring.
#include "adapter.h"
#include "spans.h"
#include "threads.h"
#include "vector_math.h"

namespace {

constexpr int64_t TASK_CHANNELS = 512;  // Their weights and latest inputs stay in the L1 cache.

class ConvolutionTask {
 public:
  ConvolutionTask(const CausalConvCall& call, const RowSpan& span, int64_t first_channel)
      : call_(call),
        span_(span),
        first_channel_(first_channel),
        channels_(std::min(TASK_CHANNELS, call.x.width - first_channel)),
        ring_(state_of(call, span) + first_channel) {}

  // T is the type of the pool's values.
  template <class T>
  void run() const {
    const float* weights = adapted_weights<T>();
    for (int64_t offset = 0; offset < span_.tokens; offset++) {
      convolve(weights, offset);
    }
    for (int64_t offset = std::max<int64_t>(0, span_.tokens - call_.kept); offset < span_.tokens; offset++) {
      std::copy_n(input(offset), channels_, kept_input(offset));
    }
  }

 private:
  // An offset counts tokens from the span's first. A negative one is that of an earlier step's token.
  float* kept_input(int64_t offset) const { return ring_ + (span_.position + offset) % call_.kept * call_.x.width; }

  const float* input(int64_t offset) const {
    return offset < 0 ? kept_input(offset) : row_of(call_.x, span_.first + offset) + first_channel_;
  }

  // Returns [conv_width, TASK_CHANNELS], with the newest token's weights first.
  template <class T>
  const float* adapted_weights() const {
    const int slot = call_.segments.slots[span_.first];
    const int64_t dense = entry_of(call_.segments.pool, slot, call_.module).dense;
    const Adapter<T> adapter(call_.segments.pool, slot);

    static thread_local Scratch<float> scratch;
    float* weights = scratch.get(call_.conv_width * TASK_CHANNELS);
    for (int64_t back = 0; back < call_.conv_width; back++) {
      const int64_t weight_row = call_.conv_width - 1 - back;
      const float* base = call_.weight + weight_row * call_.x.width + first_channel_;
      for (int64_t c = 0; c < channels_; c += LANES) {
        Vec weight = load_some(base + c, channels_ - c);
        if (dense) {
          weight += adapter.values(dense + weight_row * ceil_div(call_.x.width, LINE), first_channel_ + c);
        }
        store(weights + back * TASK_CHANNELS + c, weight);
      }
    }
    return weights;
  }

  void convolve(const float* weights, int64_t offset) const {
    const int64_t reach = std::min(call_.conv_width - 1, span_.position + offset);
    static thread_local Scratch<const float*> scratch;
    const float** inputs = scratch.get(reach + 1);
    for (int64_t back = 0; back <= reach; back++) {
      inputs[back] = input(offset - back);
    }

    float* y = row_of(call_.y, span_.first + offset) + first_channel_;
    for (int64_t c = 0; c < channels_; c += LANES) {
      const int64_t rest = channels_ - c;
      Vec sum{};
      for (int64_t back = 0; back <= reach; back++) {
        add_product(sum, load(weights + back * TASK_CHANNELS + c), load_some(inputs[back] + c, rest));
      }
      store_some(y + c, silu(sum), rest);
    }
  }

  const CausalConvCall& call_;
  const RowSpan& span_;
  const int64_t first_channel_;
  const int64_t channels_;
  float* const ring_;
};

}  // namespace

void causal_conv(const CausalConvCall* call) {
  const int64_t span_tasks = ceil_div(call->x.width, TASK_CHANNELS);
  with_float_type(call->segments.pool.dtype, [&]<class T>(T) {
    parallel_for(count_spans(*call) * span_tasks, [&](int64_t task) {
      const RowSpan& span = call->spans[task / span_tasks];
      ConvolutionTask(*call, span, task % span_tasks * TASK_CHANNELS).run<T>();
    });
  });
}
