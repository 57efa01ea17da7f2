// Flash attention for a few rows, where all that counts is to keep loads in flight. Every warp has all the
// rows, and streams its own steps of the keys with no barrier. K's next step is loaded while V is multiplied,
// and V's next step while K is.
#pragma once

#include "attention/epilogue.h"
#include "attention/mask.h"
#include "attention/queries.h"
#include "attention/score_mod.h"
#include "kernels/decode/block_totals.h"
#include "kernels/decode/config.h"
#include "kernels/decode/loader.h"

namespace fmha {

template <class Traits>
struct DecodeLoop {
  using Mma = MmaOf<Traits>;
  using Loader = typename Traits::template Loader<Traits>;
  static_assert(Traits::kWarpsM == 1 && Traits::kBlockN == Traits::kStepN && !Traits::kTakesSlotDescales);

  // Sums of more steps than this would drift, so they are flushed to the block's totals.
  static constexpr uint32_t kSegmentTiles = 128;

  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const GlobalAddress filler(arguments.filler);
    const Warp<Traits> warp(arguments.params, work);
    const TileRange range = tile_range<Traits>(arguments.params, work, Traits::kBlockN * Traits::kWarpsN);
    const BlockTotals<Traits> totals(warp, smem);
    if (range.begin < range.end) {
      const ScoreMod<Traits> score_mod(warp, work);
      const Mask<Traits> mask(warp);
      const KvSource kv(arguments.params, work, range, filler, max_page_table_idx);
      Loader loader(kv, smem);
      typename Mma::Queries queries(smem);
      const auto first_key_of = [&](uint32_t tile) {
        return range.tiles.first_key(tile) + warp.n_split * Traits::kBlockN;
      };

      const auto first_pages = Loader::look_up(kv, first_key_of(range.begin));
      auto next_pages = Loader::look_up(kv, first_key_of(range.begin + 1));
      load_queries(queries, warp, work, kv.zeros);
      loader.resolve(first_pages);
      loader.load_k();
      loader.load_v();

      for (uint32_t tile = range.begin; tile < range.end;) {
        const uint32_t segment_end = smaller(tile + kSegmentTiles, range.end);
        typename Mma::Output output;
        Softmax<Traits> softmax;
        FMHA_NO_UNROLL
        do {
          const uint32_t key = first_key_of(tile);
          typename ScoreMod<Traits>::Slopes slopes{};
          typename Mask<Traits>::Bits mask_bits{};
          if (warp.prefetches_row_inputs(key))
            slopes = score_mod.load_slopes(), mask_bits = mask.load_bits(key);
          loader.resolve(next_pages);
          next_pages = Loader::look_up(kv, first_key_of(tile + 2));

          typename Mma::Scores scores = Mma::gemm_qk(queries, loader.k());
          loader.load_k();

          score_mod.apply(scores, key, 1.0f, slopes);
          mask.apply(scores, key, mask_bits);
          softmax.online_softmax(scores, warp.lane, score_mod.softmax_scale()).apply(output);

          Mma::gemm_pv(output, scores, loader.v(key));
          loader.load_v();
        } while (++tile < segment_end);
        totals.add(softmax, output, loader.met_bad_page());
      }
      loader.finish();
    }
    if (warp.n_split == 0) write_results(warp, isa::reloaded(arguments).schedule, totals, totals.output());
  }
};

}  // namespace fmha
