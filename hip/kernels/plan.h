// The kernel that runs first. A block writes each schedule; the others write the padding rows.
#pragma once

#include "arch/kernel_traits.h"
#include "attention/arguments.h"

namespace fmha {

class plan_work {
 public:
  using Arguments = CallArguments;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  static constexpr int kGroup = 16;  // threads, and groups of them
  static constexpr int kSmemBytes = (kThreads + kGroup) * 8;

  // Enough for each thread to write a few vectors if every row is padding, up to a full device.
  static constexpr uint32_t padding_blocks(const PrefillParams& params) {
    return uint32_t(clamped<int64_t>(int64_t{params.batch.rows} * params.heads / kThreads, 1, 256));
  }

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t block, SharedAddress smem) {
    const PrefillParams& params = arguments.params;
    const BatchLayout& batch = params.batch;
    const int64_t first_row = clamped<int64_t>(batch.cu_seqlens_q.at<GlobalAddress>(0), 0, batch.rows);
    const int64_t end_row =
        clamped<int64_t>(batch.cu_seqlens_q.at<GlobalAddress>(batch.requests), first_row, batch.rows);
    const int thread = isa::thread_index();

    if (block >= arguments.schedule_count) {
      const Worker worker{(block - arguments.schedule_count) * kThreads + thread,
                          padding_blocks(params) * kThreads};
      fill_rows(params, 0, first_row, 0, -kInfinity, worker);
      fill_rows(params, end_row, batch.rows, 0, -kInfinity, worker);
      return;
    }
    const bool planned = plan(params, arguments.schedules[block], smem);
    if (thread == 0) store(item_counter<GlobalAddress>(params, arguments.schedules[block]), 0u);
    if (block != 0) return;
    static_assert(kFillerBytes == kThreads * 4);
    store(GlobalAddress(arguments.filler) + thread * 4, thread * 4 < kFillerRowBytes ? 0 : kNanInAnyType);
    if (!planned) fill_rows(params, first_row, end_row, kNanPair, quiet_nan(), {uint32_t(thread), kThreads});
  }

 private:
  struct Worker {
    uint32_t index, count;
  };

  struct Scan {
    uint64_t before, total;
  };

  // Sums `value` over the threads before this one, and over all. Its barriers let the next scan use the same
  // scratch.
  static FMHA_DEVICE Scan scan(uint64_t value, SharedAddress scratch) {
    const auto scan_group = [](SharedAddress group, int position) {
      Scan sums{0, 0};
      for (int i = 0; i < kGroup; ++i) {
        const auto term = load<uint64_t>(group + i * 8);
        sums = {sums.before + (i < position ? term : 0), sums.total + term};
      }
      return sums;
    };
    const int thread = isa::thread_index(), group = thread / kGroup;
    const SharedAddress group_totals = scratch + kThreads * 8;
    store(scratch + thread * 8, value);
    isa::barrier();
    const Scan inner = scan_group(scratch + group * kGroup * 8, thread % kGroup);
    if (thread % kGroup == 0) store(group_totals + group * 8, inner.total);
    isa::barrier();
    const Scan outer = scan_group(group_totals, group);
    return {outer.before + inner.before, outer.total};
  }

  // Returns false, and schedules nothing, if cu_seqlens_q is corrupt: rows could then have two owners.
  static FMHA_DEVICE bool plan(const PrefillParams& params, const Schedule& schedule, SharedAddress smem) {
    const int requests = params.batch.requests, each = ceil_div(requests, kThreads);
    const int begin = smaller(isa::thread_index() * each, requests), end = smaller(begin + each, requests);

    // Each entry of cu_seqlens_q is read for two requests, and may change in between. The host's bounds
    // on the grids and the scratch hold as long as the requests claim no more rows than q has.
    const uint64_t rows = params.batch.rows;
    uint64_t claimed_rows = 0, work = 0;
    for (int index = begin; index < end; ++index) {
      const Request request = read_request<GlobalAddress>(params, index);
      keep_request<GlobalAddress>(schedule, request);
      claimed_rows += request.fault == Fault::rows ? rows + 1 : request.q_len;
      const RequestLoad load = load_of(params, schedule, request);
      work += uint64_t{load.tiles} * load.keys;
    }
    const bool valid = scan(claimed_rows, smem).total <= rows;
    const Scan works = scan(work, smem);

    // A request's items and partial tiles, as the two halves of a ScheduleEntry, so that one scan sums both.
    const auto counts_at = [&](int index, SplitAllocator& allocator) -> uint64_t {
      if (!valid) return 0;
      const RequestLoad load =
          load_of(isa::reloaded(params), schedule, kept_request<GlobalAddress>(schedule, index));
      const uint32_t splits = allocator.splits_of_next(load), items = load.tiles * splits;
      return bit_cast<uint64_t>(ScheduleEntry{items, splits > 1 ? items : 0});
    };
    uint64_t counts = 0;
    SplitAllocator first_pass(schedule, works.before, works.total), second_pass = first_pass;
    for (int index = begin; index < end; ++index) counts += counts_at(index, first_pass);
    const Scan sums = scan(counts, smem);

    counts = sums.before;
    for (int index = begin; index < end; ++index) {
      store(entry_address<GlobalAddress>(schedule, index), counts);
      if (index + 1 < end) counts += counts_at(index, second_pass);
    }
    if (isa::thread_index() == 0) store(entry_address<GlobalAddress>(schedule, requests), sums.total);
    return valid;
  }

  static FMHA_DEVICE void fill_rows(const PrefillParams& params, int64_t begin, int64_t end, uint32_t pair,
                                    float lse, Worker worker) {
    const uint32_t heads = params.heads;
    for (uint32_t index = worker.index; index < (end - begin) * heads; index += worker.count) {
      const int64_t row = begin + index / heads, head = index % heads;
      for (int channel = 0; channel < params.out.channels; channel += kVecElems) {
        store(params.out.at<GlobalAddress>(row, head, channel), Words<4>{pair, pair, pair, pair});
      }
      if (params.lse.data) store(params.lse.at<GlobalAddress>(row, head), lse);
    }
  }
};

}  // namespace fmha
