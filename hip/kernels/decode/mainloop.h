// Flash attention for a few rows, where all that counts is to keep loads in flight. Every warp has all the
// rows, and streams its own steps of the keys with no barrier. K's next step is loaded while V is multiplied,
// and V's next step while K is.
//
// At head size 512 the warps share out the channels instead of the keys, and a step has one barrier.
#pragma once

#include "attention/accumulator_flush.h"
#include "attention/mask.h"
#include "attention/partial_scores.h"
#include "attention/queries.h"
#include "attention/score_mod.h"
#include "kernels/decode/block_totals.h"
#include "kernels/decode/config.h"
#include "kernels/decode/loader.h"

namespace fmha {

template <class Traits>
struct DecodeLoop {
  using Mma = MmaOf<Traits>;
  using Output = typename Mma::Output;
  using Loader = typename Traits::template Loader<Traits>;
  static_assert(Traits::kWarpsM == 1 && Traits::kBlockN == Traits::kStepN);

  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const Warp<Traits> warp(arguments.params, work);
    const TileRange range =
        tile_range<Traits>(arguments.params, work, Traits::kBlockN * Traits::kWarpsN, smem);
    const KvSource kv(arguments.params, work, range, max_page_table_idx);
    if constexpr (Traits::kWarpsD == 1) {
      // Sums of more steps than this would drift, so they are flushed to the block's totals.
      constexpr uint32_t kSegmentTiles = 128;
      const BlockTotals<Traits> totals(warp, smem);
      stream(kv, work, warp, range, smem, [&](auto add_step, const Loader& loader) {
        for (uint32_t tile = range.begin; tile < range.end;) {
          Output output;
          Softmax<Traits> softmax;
          FMHA_NO_UNROLL
          do {
            add_step(tile, softmax, output);
          } while ((range.end - ++tile) % kSegmentTiles != 0);  // counted from the end, to save a register
          totals.add(softmax, output, loader.met_bad_page());
        }
      });
      if (warp.n_split == 0) write_results(warp, isa::reloaded(arguments).schedule, totals, totals.output());
    } else {
      Output output;
      Softmax<Traits> softmax;
      stream(kv, work, warp, range, smem, [&](auto add_step, const Loader& loader) {
        AccumulatorFlush<Traits> flush(arguments, warp, softmax, output);
        flush.for_each_tile(range.begin, range.end, [&](uint32_t tile) { add_step(tile, softmax, output); });
        flush.finish();
        if (loader.met_bad_page()) softmax.poison();
        isa::barrier();  // one warp's partial results overwrite what another has flushed
      });
      write_results(warp, isa::reloaded(arguments).schedule, softmax, output);
    }
  }

 private:
  // Starts the loads, and calls `loop(add_step, loader)`. That must add the range's tiles in order.
  template <class Loop>
  static FMHA_DEVICE void stream(const KvSource& kv, const WorkItem& work, const Warp<Traits>& warp,
                                 const TileRange& range, SharedAddress smem, Loop loop) {
    if (range.begin == range.end) return;
    const PrefillParams& params = kv.params;
    const auto first_key_of = [&](uint32_t tile) {
      return range.tiles.first_key(tile) + warp.n_split * Traits::kBlockN;
    };
    const ScoreMod<Traits> score_mod(warp, work);
    const Mask<Traits> mask(warp);
    const UnmaskedRange unmasked = mask.unmasked_by_first_key(score_mod);
    const float scale = score_mod.softmax_scale();
    const bool has_list = has_key_lists<Traits>(params);
    Loader loader(kv, work, warp, first_key_of(range.begin), smem);
    typename Mma::Queries queries(smem);

    const auto first_pages = loader.look_up(first_key_of(range.begin));
    auto next_pages = loader.look_up(first_key_of(range.begin + 1));
    load_queries(queries, warp, work);
    auto next_keys = loader.resolve(first_pages);
    loader.load_k();
    loader.load_v();

    const auto add_step = [&](uint32_t tile, Softmax<Traits>& softmax, Output& output) {
      const uint32_t key = first_key_of(tile);
      typename ScoreMod<Traits>::Slopes slopes{};
      typename Mask<Traits>::Bits mask_bits{};
      const bool is_plain = unmasked.contains(key);
      if (FMHA_RARELY(!is_plain) && warp.prefetches_row_inputs(key))
        slopes = score_mod.load_slopes(), mask_bits = mask.load_bits(key);
      auto keys = next_keys;
      next_keys = loader.resolve(next_pages);
      next_pages = loader.look_up(first_key_of(tile + 2));

      typename Mma::Scores scores = Mma::gemm_qk(queries, loader.k());
      loader.load_k();
      if constexpr (Traits::kWarpsD > 1) {
        const PartialScores<Traits> partial(
            warp, smem + (Traits::kTotalsOffset + tile % 2 * PartialScores<Traits>::kBytes));
        partial.publish(scores);
        isa::barrier();
        partial.reduce(scores);
      }

      if constexpr (Traits::kInlinesSlotDescales)
        scale_by_key<Traits>(scores, Loader::factors(keys.k_descale, params.cache.k_descale), warp.lane);
      if (FMHA_RARELY(!is_plain)) {
        score_mod.apply(scores, key, 1.0f, slopes);
        // ROCm 7.0 has one register too few for the mask's arithmetic.
        if constexpr (Traits::Arch::kResultsInAgprs) scores.set(0, 0, Output::parked(scores.get(0, 0)));
        if (!has_list) mask.apply(scores, key, mask_bits);
      }
      if (has_list &&
          FMHA_RARELY(isa::any(keys.is_live[0] * keys.is_live[LanesByKey<Traits>::kKeys - 1] == 0)))
        mask.keep_listed(scores, Loader::by_column(keys.is_live));
      auto rescale = softmax.online_softmax(scores, warp.lane, scale);
      if constexpr (Traits::kInlinesSlotDescales) {
        softmax.apply_v_descales(scores, params, Loader::factors(keys.v_descale, params.cache.v_descale),
                                 warp.lane, rescale);
      }
      rescale.apply(output);

      Mma::gemm_pv(output, scores, loader.v(key));
      loader.load_v();
    };
    loop(add_step, loader);
    loader.finish();
  }
};

}  // namespace fmha
