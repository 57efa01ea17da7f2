#include "cpu/threads.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "floating_point_mode.h"

namespace fmha::cpu {
namespace {

// A child inherits OpenMP's record of the parent's workers but not the workers, and would wait for ever.
std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

int thread_count() { return is_forked_child ? 1 : int(torch::stable::get_num_threads()); }

void for_each_in_parallel(int64_t count, const std::function<void(int64_t)>& work) {
  const int64_t workers = std::min<int64_t>(count, thread_count());
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) work(i);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) {
    const DefaultFloatingPointMode mode;
    try {
      for (int64_t i = next++; i < count && !failed; i = next++) work(i);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace fmha::cpu
