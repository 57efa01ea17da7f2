// FlashAttention 2's main loop for one work item, double-buffered. All warps load the next tile of K and V
// while they multiply this one, and there is one barrier a tile. Start reading the kernels here.
#pragma once

#include "attention/accumulator_flush.h"
#include "attention/inlined_score_mod.h"
#include "attention/mask.h"
#include "attention/queries.h"
#include "attention/score_mod.h"
#include "kernels/prefill/config.h"
#include "kernels/prefill/loader.h"
#include "kernels/prefill/sixteen_row_mma.h"
#include "kernels/prefill/speculative_softmax.h"

namespace fmha {

template <class Traits>
struct DoubleBufferedLoop {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  using Loader = typename Traits::template Loader<Traits>;
  static_assert(Traits::kStages == 2 && Traits::kProducerWarps == 0);

  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const PrefillParams& params = arguments.params;
    const Warp<Traits> warp(params, work);
    const TileRange range = tile_range<Traits>(params, work, Traits::kBlockN, smem);
    const KvSource kv(params, work, range, max_page_table_idx);
    const auto stage_of = [&](uint32_t tile) { return smem + tile % Traits::kStages * Traits::kStageBytes; };
    const auto look_up = [&](uint32_t tile) { return Loader::look_up(kv, range.tiles.first_key(tile)); };

    typename Mma::Output output;
    Softmax<Traits> softmax;
    if (range.begin < range.end) {
      const ScoreMod<Traits> score_mod(warp, work);
      const InlinedScoreMod<Traits> inlined(warp, work, score_mod);
      const Mask<Traits> mask(warp);
      const UnmaskedRange unmasked = mask.unmasked_by_first_key(score_mod);
      const float scale = score_mod.softmax_scale();
      Loader loader(kv);
      typename Mma::Queries queries(smem);

      start_loading(loader, look_up(range.begin), stage_of(range.begin));
      auto next_pages = look_up(range.begin + 1);
      load_queries(queries, warp, work);
      if constexpr (!kSpeculates) loader.finish(stage_of(range.begin));
      AccumulatorFlush<Traits> flush(arguments, warp, softmax, output);

      if constexpr (!kSpeculates) {
        flush.for_each_tile(range.begin, range.end, [&](uint32_t tile) {
          isa::barrier();  // this tile has arrived, and every warp has left the other stage
          const uint32_t first_key = range.tiles.first_key(tile);
          flush.at_start_of_tile(tile - range.begin, first_key / Traits::kBlockN);
          StepInputs inputs{};
          if (FMHA_RARELY(!unmasked.contains(first_key)) && warp.prefetches_row_inputs(first_key))
            inputs = {load_descales(kv, first_key), score_mod.load_slopes(), mask.load_bits(first_key)};
          start_loading(loader, next_pages, stage_of(tile + 1));
          next_pages = look_up(tile + 2);

          FMHA_NO_UNROLL
          for (int step = 0; step < Traits::kBlockN; step += Traits::kStepN) {
            const uint32_t key = first_key + step;
            const bool is_plain = unmasked.contains(key);
            if (FMHA_RARELY(!is_plain) && !warp.seen_by_any.overlaps(key, Traits::kStepN)) continue;
            const SharedAddress k = stage_of(tile) + step * Traits::kAtomRowBytes;

            Scores scores = Mma::gemm_qk(queries, k, warp.lane);
            if (FMHA_RARELY(!is_plain)) {
              if constexpr (!Traits::Arch::kLoadsReturnInOrder) inputs.descales = load_descales(kv, key);
              score_mod.apply(scores, key, inputs.descales.k, inputs.slopes);
              mask.apply(scores, key, inputs.mask_bits);
            }
            auto rescale = softmax.online_softmax(scores, warp.lane, scale);
            if (FMHA_RARELY(!is_plain))
              softmax.apply_v_descales(scores, isa::reloaded(params), inputs.descales.v, warp.lane, rescale);
            rescale.apply(output);
            Mma::gemm_pv(output, scores, k + Traits::kSmemOffsetV, warp.lane);
          }
          loader.finish(stage_of(tile + 1));
        });
      } else {
        // The same, for long prefills on mma.sync. A warp issues an MMA every eighth clock, and ptxas fills
        // the clocks in between only from the same basic block. So a usual tile is two blocks: Q.K with the
        // next tile's loads, and P.V with the exponentials. One branch between them takes all that is rare.
        static_assert(Traits::kBlockN == Traits::kStepN && !Traits::kTakesCustomMask);
        const auto prefetch = [&](uint32_t tile) {
          start_loading(loader, next_pages, stage_of(tile + 1));
          next_pages = look_up(tile + 2);
        };
        const uint32_t seen_tiles =
            range.tiles.count_before(ceil_div<uint32_t>(warp.seen_by_any.end, Traits::kBlockN));
        const uint32_t seen_end = clamped(seen_tiles, range.begin, range.end);
        flush.for_each_tile(range.begin, seen_end, [&](uint32_t tile) {
          // Beside P.V, dequantizing would make ptxas read all of V at once, for which there are no
          // registers.
          loader.finish(stage_of(tile));
          Mma::wait_at_named_barrier();  // other warps may come to it from the loop below
          const uint32_t first_key = range.tiles.first_key(tile);
          Scores scores = Mma::gemm_qk(queries, stage_of(tile), warp.lane, [&] { prefetch(tile); });
          FMHA_UNROLL
          for (int row = 0; row < Scores::kRows; ++row)
            update_row(scores, row, [&](float score, int column) {
              return inlined.second_half(inlined.first_half(score, column));
            });
          SpeculativeSoftmax<Traits> speculation(scores, softmax, scale);
          const bool holds = speculation.holds();
          if (FMHA_RARELY(isa::any(!(unmasked.contains(first_key) & holds)))) {
            if (isa::any(!holds | score_mod.changes_scores() | warp.spans.exist_in_this_lane())) {
              score_mod.apply(scores, first_key);
              mask.apply(scores, first_key);
              speculation.redo(scores, output, warp.lane);
            } else {
              mask.apply_window(speculation.exponents(), first_key);
            }
          }
          Mma::gemm_pv(output, speculation.probabilities(), stage_of(tile) + Traits::kSmemOffsetV, warp.lane);
        });
        // Only later warps' rows see the remaining tiles.
        next_pages = look_up(seen_end + 1);  // again, so that the last flush could use those registers
        FMHA_NO_UNROLL
        for (uint32_t tile = seen_end; tile < range.end; ++tile) {
          loader.finish(stage_of(tile));
          Mma::wait_at_named_barrier();
          prefetch(tile);
        }
        loader.finish(stage_of(range.end));
      }
      flush.finish();
      inlined.finish(softmax);
    }
    write_results(warp, arguments.schedule, softmax, output);
  }

 private:
  static constexpr bool kSpeculates = Traits::kSpeculatesSoftmax;
  static_assert(kSpeculates || Traits::kInlinedFeatures == 0);

  // What a step's options need from global memory.
  struct StepInputs {
    KeyDescales descales;
    typename ScoreMod<Traits>::Slopes slopes;
    typename Mask<Traits>::Bits mask_bits;
  };

  static FMHA_DEVICE KeyDescales load_descales(const KvSource& kv, uint32_t first_key) {
    if constexpr (Traits::kTakesSlotDescales) return Loader::load_descales(kv, first_key);
    return {};
  }

  static FMHA_DEVICE void start_loading(Loader& loader, const typename Loader::Pages& pages,
                                        SharedAddress stage) {
    loader.resolve(pages);
    loader.load_k(stage);
    loader.load_v(stage);
  }
};

}  // namespace fmha
