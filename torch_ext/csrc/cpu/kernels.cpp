#include "cpu/kernels.h"

#include <cstring>
#include <new>

#include "core/append_kv.h"
#include "core/merge_states.h"
#include "cpu/instruction_sets.h"
#include "cpu/plan.h"
#include "cpu/threads.h"
#include "error.h"
#include "interrupts.h"

namespace fmha::cpu {
namespace {

void write_padding(const PrefillParams& params, Range rows) {
  const size_t row_bytes = params.out.channels * element_size(params.out.type);
  for (int row = rows.begin; row < rows.end; ++row) {
    stop_if_interrupted();
    for (int head = 0; head < params.heads; ++head) {
      std::memset(const_cast<char*>(params.out.at<HostAddress>(row, head).pointer), 0, row_bytes);
      if (params.lse.data) store(params.lse.at<HostAddress>(row, head), -kInfinity);
    }
  }
}

void run(const PrefillParams& params, const Kernel& kernel, const Plan& plan) {
  for_each_in_parallel(plan.shares.size(), [&](int64_t share) {
    const Task* const end = plan.tasks.data() + plan.shares[share].end;
    for (const Task* task = plan.tasks.data() + plan.shares[share].begin; task < end; ++task)
      kernel.run(params, *task, max_page_table_idx_of(params, *task), task + 1 < end ? task + 1 : nullptr);
  });
}

bool is_plain_copy(const RowsView& source, const CacheView& cache, const DescaleView& descale) {
  return source.type == cache.type && cache.is_linear() && !descale.data;
}

void copy_row(const RowsView& source, const CacheView& cache, int row, int head, int64_t page,
              uint32_t token) {
  std::memmove(static_cast<char*>(cache.data) + cache.slot_offset(page, token, head),
               source.at<HostAddress>(row, head).pointer, cache.channels * element_size(cache.type));
}

void append_row(const AppendParams& params, int row, int head) {
  const PagedCache& cache = params.cache;
  const bool has_v = cache.v.channels > 0;
  if (!is_plain_copy(params.k, cache.k, cache.k_descale) ||
      (has_v && !is_plain_copy(params.v, cache.v, cache.v_descale))) {
    return append_kv_channels<HostAddress>(params, row, head, 0, kMaxHeadSize);
  }
  const int64_t slot = params.slots.at<HostAddress>(row), page_size = cache.page_size.value();
  if (!slot_in_pool(cache, slot)) return;
  copy_row(params.k, cache.k, row, head, slot / page_size, slot % page_size);
  if (has_v) copy_row(params.v, cache.v, row, head, slot / page_size, slot % page_size);
}

}  // namespace

void prefill(const PrefillParams& params) {
  const Kernel& kernel = *instruction_set().kernel;
  RequestReader reader(params);
  try {
    while (!reader.is_done())
      run(params, kernel, make_plan(params, reader, kernel.panel_rows, thread_count()));
  } catch (const std::bad_alloc&) {
    fail("out of memory for the CPU kernel's scratch");
  }
  write_padding(params, {0, reader.rows().begin});
  write_padding(params, {reader.rows().end, params.batch.rows});
}

// Threads take whole heads, so that of two rows with one slot the later always wins.
void append(const AppendParams& params) {
  constexpr int kMinRowsForThreads = 16;
  const int heads = params.cache.heads,
            heads_per_task = params.rows < kMinRowsForThreads ? larger(heads, 1) : 1;
  for_each_in_parallel(heads / heads_per_task, [&](int64_t task) {
    for (int row = 0; row < params.rows; ++row) {
      if (row % 1024 == 1023) stop_if_interrupted();
      for (int head = task * heads_per_task; head < (task + 1) * heads_per_task; ++head) {
        append_row(params, row, head);
      }
    }
  });
}

void merge(const MergeParams& params) {
  constexpr int kChannels = 64;
  for_each_in_parallel(params.rows, [&](int64_t row) {
    for (int head = 0; head < params.heads; ++head) {
      for (int begin = 0; begin < params.out.channels; begin += kChannels) {
        merge_state_channels<HostAddress, kChannels>(params, int(row), head, begin);
      }
    }
  });
}

int64_t run_bare_fmas(int64_t steps) {
  FMHA_REQUIRE(steps >= 0 && steps <= INT32_MAX, "steps must be 0 to ", INT32_MAX, ", got ", steps);
  const Kernel& kernel = *instruction_set().kernel;
  std::atomic<int64_t> flops{0};
  for_each_in_parallel(thread_count(), [&](int64_t) { flops += kernel.run_bare_fmas(steps); });
  return flops;
}

std::string describe() { return instruction_set().name; }

}  // namespace fmha::cpu
