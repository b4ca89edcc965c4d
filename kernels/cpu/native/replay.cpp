// Runs the calls that recording.py has recorded.
#include "arguments.h"

void replay(const RecordedCall* calls, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    calls[i].kernel(calls[i].call);
  }
}
