// A warp-specialized main loop for an output of 512 channels, as FlashAttention 3 has for large heads. One
// warpgroup gathers Q, K and V. Of the two that multiply, the first computes Q.K and the softmax, and hands P
// to the second. Each then multiplies P by its half of V's channels:
//
//   warpgroup 0   | Q K[t]^T | softmax of t | P[t] V[t], first half  | Q K[t+1]^T | softmax of t+1 |
//   warpgroup 1                             | P[t] V[t], second half |
#pragma once

#include "arch/nvidia/wgmma.h"
#include "attention/accumulator_flush.h"
#include "attention/key_finder.h"
#include "attention/mask.h"
#include "attention/score_mod.h"
#include "kernels/mla_sm90/config.h"
#include "kernels/mla_sm90/shared_storage.h"
#include "kernels/prefill_sm90/loader.h"

namespace fmha {

template <class Traits>
class WideHeadWgmmaLoop {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  using Loader = typename Traits::template Loader<Traits>;
  using Storage = WideHeadStorage<Traits>;
  static_assert(!Traits::kTakesKeySpans && !Traits::kTakesAlibi && !Traits::kTakesSlotDescales);
  static constexpr int kProducerRegisters = 40, kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;

 public:
  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const TileRange range = tile_range<Traits>(arguments.params, work, Traits::kBlockN, smem);
    // Uniform, or ptxas would work the address out again for every tile, from a special register.
    Storage storage(SharedAddress{} + isa::uniform(smem.offset));
    const int warpgroup = isa::uniform(isa::thread_index() / kWarpgroupThreads);
    if (warpgroup == kProducerWarpgroup) {
      isa::shrink_registers<kProducerRegisters>();
      if (range.begin < range.end)
        produce({arguments.params, work, range, max_page_table_idx}, work, range, storage);
    } else {
      isa::grow_registers<kConsumerRegisters>();
      consume(arguments, work, range, storage, warpgroup);
    }
  }

 private:
  static FMHA_DEVICE void produce(const KvSource& kv, const WorkItem& work, const TileRange& range,
                                  Storage& storage) {
    using Rows = ProducerRows<Traits, Traits::kBlockN>;
    const int token = query_row(kv.params, work, 0).token;
    const VisibleKeys window = visible_to_any(kv.params.window, work.request, token, token);
    const auto index_in = [&](uint32_t tile) { return Rows::key(range.tiles.first_key(tile), 0); };
    KeyFinder<Traits> finder(kv, work);
    const auto look_up = [&](uint32_t tile) {
      const auto is_visible = [&](uint32_t listed) { return window.contains(listed); };
      return kv.look_up(kv.params, finder.key_at(index_in(tile), index_in(tile + 1), is_visible));
    };
    Loader loader(kv, work);
    finder.prefetch(index_in(range.begin));
    auto pages = look_up(range.begin);
    loader.load_q(storage.q);

    FMHA_NO_UNROLL
    for (uint32_t tile = range.begin; tile < range.end; ++tile) {
      const SharedAddress keys = storage.keys.producer_acquire();
      if (Rows::thread() % Rows::kRowLanes < Rows::kPasses) store(keys + Rows::own_row() * 4, pages.key());
      storage.keys.producer_commit_stores();
      loader.resolve(pages);
      pages = look_up(tile + 1);
      loader.load_k(storage.k);
      if constexpr (Traits::CacheFormat::kIsQuantized) loader.template finish_k<0>(storage.k);
      if constexpr (!Traits::kVInsideK) {
        loader.load_v(storage.v);
        if constexpr (Traits::CacheFormat::kIsQuantized) loader.template finish_v<0>(storage.v);
      }
    }
    Loader::finish();
  }

  static FMHA_DEVICE void consume(const AttentionArguments& arguments, const WorkItem& work,
                                  const TileRange& range, Storage& storage, int warpgroup) {
    const Warp<Traits> warp(arguments.params, work);
    typename Mma::Output output;
    Softmax<Traits> softmax;
    if (range.begin < range.end) {
      const ScoreMod<Traits> score_mod(warp, work);
      AccumulatorFlush<Traits> flush(arguments, warp, softmax, output);
      flush.for_each_tile(range.begin, range.end, [&](uint32_t) {
        typename Mma::Probabilities probabilities;
        typename Softmax<Traits>::Rescale rescale;
        if (warpgroup == 0) {
          Scores scores = masked_scores(warp, score_mod, storage);
          rescale = softmax.online_softmax(scores, warp.lane, score_mod.softmax_scale());
          probabilities.set(scores);
          storage.send(probabilities, softmax);
        } else {
          rescale = storage.receive(probabilities, softmax);
        }
        rescale.apply(output);

        const SharedAddress v = Traits::kVInsideK ? storage.k.consumer_wait() : storage.v.consumer_wait();
        isa::fence_async_proxy();
        Mma::start_gemm_pv(output, probabilities, v + warpgroup * Traits::kAtomsV / 2 * Traits::kAtomBytes);
        Mma::template wait<0>(output);
        Traits::kVInsideK ? storage.k.consumer_release() : storage.v.consumer_release();
      });
      flush.finish();
      // One warp's partial results overwrite what another has flushed.
      isa::wait_at_barrier<2 * kWarpgroupThreads>(kFirstPingPongBarrier);
    }
    write_results(warp, arguments.schedule, softmax, output);
  }

  static FMHA_DEVICE Scores masked_scores(const Warp<Traits>& warp, const ScoreMod<Traits>& score_mod,
                                          Storage& storage) {
    const SharedAddress q = storage.q.consumer_wait(), k = storage.k.consumer_wait();
    isa::fence_async_proxy();
    Scores scores;
    Mma::start_gemm_qk(scores, q, k);
    const SharedAddress keys = storage.keys.consumer_wait();
    const auto own = load<Words<2>>(keys + warp.lane * 8);
    const bool at_edge =
        isa::any(!(warp.seen_by_all.contains(own.word[0]) & warp.seen_by_all.contains(own.word[1])));
    Mma::template wait<0>(scores);
    if constexpr (!Traits::kVInsideK) storage.k.consumer_release();

    const Mask<Traits> mask(warp);
    if (FMHA_RARELY(at_edge | score_mod.changes_scores() | mask.has_custom_mask())) {
      if (score_mod.changes_scores()) score_mod.scale_and_cap(scores, 1.0f);
      mask.apply(scores, warp.work(), TileKeys{keys, uint32_t(isa::opaque(warp.lane))});
    }
    isa::sync_warp();  // the lanes have read each other's keys
    storage.keys.consumer_release();
    return scores;
  }

  // The key of each column of a lane's scores.
  struct TileKeys {
    SharedAddress first;
    uint32_t lane;

    FMHA_DEVICE uint32_t operator[](int column) const {
      return load<uint32_t>(first + Mma::key_of(lane, column) * 4);
    }
  };
};

}  // namespace fmha
