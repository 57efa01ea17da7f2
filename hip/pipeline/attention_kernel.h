// A block of the attention kernel: find its work, bound its page table, run a pipeline.
#pragma once

#include "pipeline/lockstep.h"

#if defined(FMHA_ISA_SM90A)
#include "pipeline/producer_consumer.h"
#endif

namespace fmha {

template <class Tile>
class ProducerConsumer;

template <DType kType, int kBucket, TileKind kKind>
struct AttentionKernel {
  using Arguments = AttentionArguments;
  static constexpr TileShape kShape = tile_shape(isa::kTarget, kBucket, kKind);
  static constexpr int kThreads = kShape.threads(), kBlocksPerUnit = kShape.blocks_per_unit;
  static constexpr int kSharedBytes = kShape.shared_bytes(kBucket);

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t block, SharedAddress shared) {
    // A library has the same kernels for each of its targets; this one is empty where it is never launched.
    if constexpr (kKind != TileKind::wgmma || isa::kTarget == Target::sm_90a) {
      const PrefillParams& params = arguments.params;
      WorkItem work;
      if (!find_work<GlobalAddress, Numbering::items>(params, arguments.schedule, block, work)) return;
      const auto max_page_table_idx = MaxPageTableIdx::of(work.request.kv_len, params.cache.page_size);
      if constexpr (kKind == TileKind::wgmma) {
        ProducerConsumer<Tile<kType, kBucket, kKind>>::attend(arguments, work, shared, max_page_table_idx);
      } else {
        attend_in_lockstep<Tile<kType, kBucket, kKind>>(arguments, work, shared, max_page_table_idx);
      }
    }
  }
};

}  // namespace fmha
