// FlashAttention 3's warp-specialized main loop, in persistent blocks. One warpgroup claims work items and
// gathers their Q, K and V. Two multiply, in ping-pong, and each computes a tile's softmax while the tile
// before is multiplied by V:
//
//   tensor cores   | 0: K[t] V[t-1] | 1: K[t] V[t-1] | 0: K[t+1] V[t] | 1: K[t+1] V[t] |
//   warpgroup 0             | softmax of t       |             | softmax of t+1     |
//   warpgroup 1                              | softmax of t       |             | softmax of t+1
#pragma once

#include "arch/nvidia/wgmma.h"
#include "attention/accumulator_flush.h"
#include "attention/mask.h"
#include "attention/score_mod.h"
#include "kernels/prefill_sm90/config.h"
#include "kernels/prefill_sm90/epilogue.h"
#include "kernels/prefill_sm90/loader.h"
#include "kernels/prefill_sm90/shared_storage.h"

namespace fmha {

template <class Traits>
class WarpSpecializedLoop {
  using Mma = MmaOf<Traits>;
  using Loader = typename Traits::template Loader<Traits>;
  static_assert(Traits::kThreads == 3 * kWarpgroupThreads && !Traits::kTakesKeyLists);
  static constexpr int kProducerRegisters = Traits::kHeadDimV > 128 ? 40 : 56;
  static constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;  // all start with 168

 public:
  // `with_item(number, use)` calls `use(work, max_page_table_idx)`, or returns false if there is no such
  // item.
  template <class WithItem>
  static FMHA_DEVICE void attend_all(const AttentionArguments& arguments, SharedAddress smem,
                                     WithItem with_item) {
    // Uniform, or ptxas would work the address out again for every tile, from a special register.
    SharedStorage<Traits> storage(SharedAddress{} + isa::uniform(smem.offset));
    const int warpgroup = isa::uniform(isa::thread_index() / kWarpgroupThreads);
    if (warpgroup == kProducerWarpgroup) {
      isa::shrink_registers<kProducerRegisters>();
      const auto counter = item_counter<GlobalAddress>(arguments.params, arguments.schedule);
      const auto produce_item = [&](const WorkItem& work, MaxPageTableIdx max_page_table_idx) {
        produce(arguments, work, storage, max_page_table_idx);
      };
      while (with_item(storage.claim_item(counter), produce_item)) continue;
      storage.send_item({});
      Loader::finish();
    } else {
      isa::grow_registers<kConsumerRegisters>();
      const PingPong ping_pong(warpgroup);
      for (ClaimedItem item; (item = storage.receive_item()).work.rows > 0;) {
        const WorkItem& work = item.work;
        const TileRange range = split_of<Traits>(item.keys, work, Traits::kBlockN);
        if (warpgroup * Mma::kWarpgroupM < int(work.rows)) {
          consume(arguments, work, range, storage, ping_pong, warpgroup);
        } else if (range.begin < range.end) {
          skip(range, storage, ping_pong);
        }
        isa::sync_warp();  // or ptxas takes the whole loop for divergent, and uses no uniform registers
      }
      ping_pong.finish();
    }
  }

  static FMHA_DEVICE void produce(const AttentionArguments& arguments, const WorkItem& work,
                                  SharedStorage<Traits>& storage, MaxPageTableIdx max_page_table_idx) {
    const SpannedKeys keys = storage.keys_of(arguments.params, work);
    storage.send_item({work, keys});
    const TileRange range = split_of<Traits>(keys, work, Traits::kBlockN);
    if (range.begin >= range.end) return;
    const KvSource kv(arguments.params, work, range, max_page_table_idx);
    Loader loader(kv, work);
    // The page ids arrive while Q is loaded, unless dequantizing it leaves them no register.
    constexpr bool kLoadsQFirst = Traits::CacheFormat::kIsQuantized && Traits::kHeadDimV > 128;
    if constexpr (kLoadsQFirst) loader.load_q(storage.q);
    auto pages = Loader::look_up(kv, range.tiles.first_key(range.begin));
    if constexpr (!kLoadsQFirst) loader.load_q(storage.q);

    const auto load_k = [&](uint32_t tile) {
      loader.resolve(pages);
      pages = Loader::look_up(kv, range.tiles.first_key(tile + 1));
      loader.load_k(storage.k);
    };
    if constexpr (Traits::CacheFormat::kIsQuantized) load_k(range.begin);
    FMHA_NO_UNROLL
    for (uint32_t tile = range.begin; tile < range.end; ++tile) {
      if constexpr (Traits::CacheFormat::kIsQuantized) {
        // K is dequantized while V is on its way, and V while the next K is.
        loader.load_v(storage.v);
        loader.template finish_k<1>(storage.k);
        tile + 1 < range.end ? load_k(tile + 1) : isa::commit_copies();
        loader.template finish_v<1>(storage.v);
      } else {
        load_k(tile);
        loader.load_v(storage.v);
      }
    }
  }

 private:
  // The producer never learns when its copies land, so the proxy fences that wgmma needs are the consumers'.
  static FMHA_DEVICE void consume(const AttentionArguments& arguments, const WorkItem& work,
                                  const TileRange& range, SharedStorage<Traits>& storage,
                                  const PingPong& ping_pong, int warpgroup) {
    const Warp<Traits> warp(arguments.params, work);
    typename Mma::Output output;
    Softmax<Traits> softmax;
    if (range.begin < range.end) {
      const ScoreMod<Traits> score_mod(warp, work);
      const Mask<Traits> mask(warp);
      const UnmaskedRange unmasked = mask.unmasked_by_first_key(score_mod);
      typename Mma::Scores scores;
      typename Mma::Probabilities probabilities;
      const auto softmax_of = [&](uint32_t tile) {
        const uint32_t first_key = range.tiles.first_key(tile);
        if (FMHA_RARELY(!unmasked.contains(first_key))) {
          score_mod.apply(scores, first_key);
          mask.apply(scores, first_key);
        }
        return softmax.online_softmax(scores, warp.lane, score_mod.softmax_scale());
      };

      // Finished rows leave through Q's stage, unless the next item's Q has no other.
      const bool writes_through_smem = Traits::kStagesQ > 1 && work.splits == 1;
      const SharedAddress q_stage = storage.q.consumer_wait();
      const SharedAddress q = Mma::rows_of_warpgroup(q_stage, warpgroup);

      AccumulatorFlush<Traits> flush(arguments, warp, softmax, output);
      FMHA_NO_UNROLL
      for (uint32_t first = range.begin;; first += flush.kSegmentTiles) {
        const uint32_t end = smaller(first + flush.kSegmentTiles, range.end);
        const SharedAddress first_k = storage.k.consumer_wait();
        isa::fence_async_proxy();
        ping_pong.wait();
        Mma::start_gemm_qk(scores, q, first_k);
        ping_pong.arrive();
        Mma::template wait<0>(scores);
        storage.k.consumer_release();
        softmax_of(first).apply(output);
        probabilities.set(scores);

        FMHA_NO_UNROLL
        for (uint32_t tile = first + 1; tile < end; ++tile) {
          const SharedAddress v = storage.v.consumer_wait();
          const SharedAddress k = storage.k.consumer_wait();
          isa::fence_async_proxy();
          ping_pong.wait();
          Mma::start_gemm_qk(scores, q, k);
          Mma::start_gemm_pv(output, probabilities, v);
          ping_pong.arrive();
          Mma::template wait<1>(scores);
          storage.k.consumer_release();
          const auto rescale = softmax_of(tile);
          Mma::template wait<0>(output);
          storage.v.consumer_release();
          rescale.apply(output);
          probabilities.set(scores);
        }
        if (end == range.end && !writes_through_smem) storage.q.consumer_release();

        const SharedAddress last_v = storage.v.consumer_wait();
        isa::fence_async_proxy();
        Mma::start_gemm_pv(output, probabilities, last_v);
        Mma::template wait<0>(output);
        storage.v.consumer_release();
        if (end == range.end) break;
        flush.flush();     // with no P pending, for which there would be no registers
        isa::sync_warp();  // as after an item
      }
      flush.finish();
      if (writes_through_smem) {
        write_results_through_smem(warp, softmax, output, q_stage, [&] { warpgroup_barrier(warpgroup); });
        return storage.q.consumer_release();
      }
    }
    write_results(warp, arguments.schedule, softmax, output);
  }

  // A warpgroup that an item has no rows for keeps in step with the others, and multiplies nothing.
  static FMHA_DEVICE void skip(const TileRange& range, SharedStorage<Traits>& storage,
                               const PingPong& ping_pong) {
    storage.q.consumer_skip();
    FMHA_NO_UNROLL
    for (uint32_t tile = range.begin; tile < range.end; ++tile) {
      ping_pong.wait();
      ping_pong.arrive();
      storage.k.consumer_skip();
      storage.v.consumer_skip();
    }
  }
};

}  // namespace fmha
