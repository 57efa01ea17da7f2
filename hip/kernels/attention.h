// A block of an attention kernel finds its work, bounds its page table, and runs its config's main loop.
#pragma once

#include "arch/arch.h"
#include "attention/arguments.h"
#include "core/paged_kv.h"

namespace fmha {

template <class Config>
struct attention {
  using Arguments = AttentionArguments;
  using Shape = KernelShape<Config>;
  // A library has the same symbols for each of its targets. This one is empty where it is never launched.
  static constexpr bool kHasBody =
      runs_on(Shape::Arch::kTarget, isa::kTarget) && (kHasOptionalFp8Mma || !Shape::kNeedsOptionalFp8Mma);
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
      if (!find_work<GlobalAddress, Numbering::items>(params, arguments.schedule, block, work)) return;
      const auto max_page_table_idx = MaxPageTableIdx::of(work.request.kv_len, params.cache.page_size);
      MainLoop::attend(arguments, work, smem, max_page_table_idx);
    }
  }
};

}  // namespace fmha
