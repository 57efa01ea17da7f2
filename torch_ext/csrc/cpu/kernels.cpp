#include "cpu/kernels.h"

#include <cstring>
#include <new>

#include "core/append_kv.h"
#include "core/merge_states.h"
#include "cpu/instruction_sets.h"
#include "cpu/plan.h"
#include "cpu/shared_prefixes.h"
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

void run(const PrefillParams& params, const Kernel& kernel, const std::vector<Task>& uncut) {
  const Plan plan = make_plan(params, uncut, kernel.panel_rows, thread_count());
  for_each_in_parallel(plan.shares.size(), [&](int64_t share) {
    const Task* const end = plan.tasks.data() + plan.shares[share].end;
    for (const Task* task = plan.tasks.data() + plan.shares[share].begin; task < end; ++task)
      kernel.run(params, *task, max_page_table_idx_of(params, *task), task + 1 < end ? task + 1 : nullptr);
  });
}

// Whether a row is only copied, or goes to FP8. The rest is rare, and left to core's scalar code.
bool has_fast_path(const RowsView& source, const CacheView& cache, const DescaleView& descale) {
  return (source.type == cache.type && !descale.data) || is_fp8(cache.type);
}

template <int kBytes>
void scatter(const char* row, int64_t bytes, char* destination, int64_t stride) {
  for (int64_t done = 0; done < bytes; done += kBytes, destination += stride)
    std::memcpy(destination, row + done, kBytes);
}

void write_row(const Kernel& kernel, const char* source, DType source_type, const CacheView& cache,
               const DescaleView& descale, int head, int64_t page, uint32_t token) {
  char* const destination = static_cast<char*>(cache.data) + cache.slot_offset(page, token, head);
  const int size = element_size(cache.type), bytes = cache.channels * size;
  char quantized[kMaxHeadSize];
  if (source_type != cache.type || descale.data) {
    const float divisor = descale.data ? descale.of_slot<HostAddress>(page, token, head) : 1.0f;
    char* const row = cache.is_linear() ? destination : quantized;
    kernel.quantize_row(source, source_type, cache.channels, divisor, cache.type, row);
    if (cache.is_linear()) return;
    source = quantized;
  }
  if (cache.is_linear()) return void(std::memmove(destination, source, bytes));
  const auto scatter_row = cache.channel_shift > 0 ? scatter<16>
                           : size == 1             ? scatter<1>
                           : size == 2             ? scatter<2>
                                                   : scatter<4>;
  scatter_row(source, bytes, destination, cache.channel_stride);
}

void append_row(const AppendParams& params, const Kernel& kernel, int row, Range heads) {
  const PagedCache& cache = params.cache;
  const bool has_v = cache.v.channels > 0;
  if (!has_fast_path(params.k, cache.k, cache.k_descale) ||
      (has_v && !has_fast_path(params.v, cache.v, cache.v_descale))) {
    for (int head = heads.begin; head < heads.end; ++head)
      append_kv_channels<HostAddress>(params, row, head, 0, kMaxHeadSize);
    return;
  }
  const int64_t slot = params.slots.at<HostAddress>(row);
  if (!slot_in_pool(cache, slot)) return;
  const int64_t page = slot / cache.page_size.value(), token = slot % cache.page_size.value();
  for (int head = heads.begin; head < heads.end; ++head) {
    write_row(kernel, params.k.at<HostAddress>(row, head).pointer, params.k.type, cache.k, cache.k_descale,
              head, page, token);
    if (has_v)
      write_row(kernel, params.v.at<HostAddress>(row, head).pointer, params.v.type, cache.v, cache.v_descale,
                head, page, token);
  }
}

}  // namespace

void prefill(const PrefillParams& params) {
  const Kernel& kernel = *instruction_set().kernel;
  RequestReader reader(params);
  try {
    while (!reader.is_done()) {
      std::vector<Task> tasks = read_tasks(params, reader, kernel.panel_rows);
      const SharedPrefixes prefixes(params, tasks);
      if (!prefixes.tasks().empty()) run(prefixes.params(), kernel, prefixes.tasks());
      run(params, kernel, tasks);
    }
  } catch (const std::bad_alloc&) {
    fail("out of memory for the CPU kernel's scratch");
  }
  write_padding(params, {0, reader.rows().begin});
  write_padding(params, {reader.rows().end, params.batch.rows});
}

// Threads take whole heads, so that of two rows with one slot the later always wins.
void append(const AppendParams& params) {
  constexpr int kMinRowsForThreads = 16;
  const Kernel& kernel = *instruction_set().kernel;
  const int heads = params.cache.heads;
  const int tasks = params.rows < kMinRowsForThreads ? 1 : smaller(heads, thread_count());
  for_each_in_parallel(tasks, [&](int64_t task) {
    for (int row = 0; row < params.rows; ++row) {
      if (row % 128 == 127) stop_if_interrupted();
      append_row(params, kernel, row, Range{0, heads}.nth_part(task, tasks));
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
