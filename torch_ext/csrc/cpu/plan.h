// Cuts a varlen batch into tasks of similar cost: by rows, by KV heads, and by keys (split-KV).
#pragma once

#include <list>

#include "cpu/request_reader.h"
#include "cpu/task.h"

namespace fmha::cpu {

struct Plan {
  std::vector<Task> tasks;         // the longest first, so that the threads finish together
  std::vector<Range> shares;       // of the tasks: what a thread takes at once, and can so prefetch
  std::list<SplitResults> splits;  // a list, because tasks point into it
};

// A task for each of the next requests: all of them, unless they make thousands of panels.
std::vector<Task> read_tasks(const PrefillParams& params, RequestReader& reader, int panel_rows);

// Only a cut through the keys changes a result's bits, and `num_splits` = 1 forbids it.
Plan make_plan(const PrefillParams& params, const std::vector<Task>& tasks, int panel_rows, int threads);

}  // namespace fmha::cpu
