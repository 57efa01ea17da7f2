#include "cpu/threads.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "floating_point_mode.h"
#include "interrupts.h"

namespace fmha::cpu {
namespace {

// A child inherits OpenMP's record of the parent's workers but not the workers, and would wait for ever.
std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// Only the calling thread can notice Ctrl-C, so it must not wait at the pool's barrier while others work.
void wait_for_none(const std::atomic<int>& working) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (working > 0) {
    stop_if_interrupted();
    // Sleeping would delay a short call.
    std::chrono::steady_clock::now() - start < 10ms ? std::this_thread::yield()
                                                    : std::this_thread::sleep_for(100us);
  }
}

}  // namespace

int thread_count() { return is_forked_child ? 1 : int(torch::stable::get_num_threads()); }

void for_each_in_parallel(int64_t count, const std::function<void(int64_t)>& work) {
  const int64_t workers = std::min<int64_t>(count, thread_count());
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) stop_if_interrupted(), work(i);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<int> working{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  const auto keeping_error = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  InterruptibleCall* const call = InterruptibleCall::current();
  torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) {
    const DefaultFloatingPointMode mode;
    const InterruptibleCall::Scope scope(call);
    ++working;
    keeping_error([&] {
      for (int64_t i = next++; i < count && !failed; i = next++) stop_if_interrupted(), work(i);
    });
    --working;
    if (call && call->is_caller()) keeping_error([&] { wait_for_none(working); });
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace fmha::cpu
