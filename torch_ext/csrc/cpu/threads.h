// Parallel loops on torch's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace fmha::cpu {

// torch's count, or 1 in a forked child.
int thread_count();

// Calls `work(i)` for i in [0, count), which the threads take in order as they fall idle.
// The first exception is rethrown on the calling thread. Ctrl-C stops the loop between two calls.
void for_each_in_parallel(int64_t count, const std::function<void(int64_t)>& work);

}  // namespace fmha::cpu
