// A block of an attention kernel finds its work, bounds its page table, and runs its config's main loop.
#pragma once

#include "arch/arch.h"
#include "attention/planner.h"
#include "core/paged_kv.h"

namespace fmha {

template <class Config>
struct attention {
  using Arguments = AttentionArguments;
  using Shape = KernelShape<Config>;
  // A library has the same symbols for each of its targets. This one is empty where it is never launched.
  static constexpr bool kHasBody = runs_on(Shape::Arch::kTarget, isa::kTarget);
  static constexpr int kThreads = Shape::kThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kSmemBytes = kHasBody ? Shape::kSmemBytes : 0;

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t block, SharedAddress smem) {
    using MainLoop = typename Config::template MainLoop<KernelTraits<Config>>;
    const PrefillParams& params = arguments.params;
    if constexpr (kHasBody && Config::kPersistent) {
      MainLoop::attend_all(arguments, smem, [&](uint32_t item, auto use) {
        WorkItem work;
        const bool found = find_work<GlobalAddress, Numbering::items>(params, arguments.schedule, item, work);
        if (found) use(work, MaxPageTableIdx::of(work.request.kv_len, params.cache.page_size));
        return found;
      });
    } else if constexpr (kHasBody) {
      WorkItem work;
      if (!find_own_work(arguments, block, smem, work)) return;
      const auto max_page_table_idx = MaxPageTableIdx::of(work.request.kv_len, params.cache.page_size);
      MainLoop::attend(arguments, work, smem, max_page_table_idx);
    }
  }

 private:
  static FMHA_DEVICE bool find_own_work(const Arguments& arguments, uint32_t block, SharedAddress smem,
                                        WorkItem& work) {
    if constexpr (Config::kPlansCall) {
      if (arguments.first_planner_block > 0)
        return Planner<kThreads>::plan_and_find_work(arguments, block, smem, work);
    }
    return find_work<GlobalAddress, Numbering::items>(arguments.params, arguments.schedule, block, work);
  }
};

}  // namespace fmha
