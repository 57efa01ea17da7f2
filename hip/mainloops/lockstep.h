// Flash attention for one work item. All warps load the next tile while they compute this one,
// and meet at one barrier per tile.
#pragma once

#include "attention/arguments.h"
#include "attention/long_sums.h"
#include "attention/queries.h"
#include "attention/scores.h"
#include "loaders/pages.h"

namespace fmha {

template <class Tile>
struct Lockstep {
  using A = Arch<Tile>;
  static_assert(Tile::kStages == 2 && Tile::kProducerWarps == 0);

  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress shared, MaxPageTableIdx max_page_table_idx) {
    const PrefillParams& params = arguments.params;
    const GlobalAddress filler(arguments.filler);
    const Warp<Tile> warp(params, work);
    const KeyRange range = key_range(params, work, Tile::kKeys);
    const auto stage_of = [&](uint32_t tile) { return shared + tile % Tile::kStages * Tile::kStageBytes; };
    const auto look_up = [&](uint32_t tile) {
      return PageLookup<Tile>(params, work, range.tiles.first_key(tile), max_page_table_idx);
    };

    typename A::Output output;
    OnlineSoftmax<Tile> softmax;
    // Without keys the table may have no entry at all.
    if (range.begin < range.end) {
      const Logits<Tile> logits(warp, work);
      typename Tile::template Loader<Tile> loader(params, work.kv_head, range.live, filler);
      typename A::Queries queries(shared);

      loader.start(look_up(range.begin), stage_of(range.begin));
      PageLookup<Tile> next_pages = look_up(range.begin + 1);
      load_queries(queries, warp, work, filler);
      loader.finish(stage_of(range.begin));

      LongSums<Tile, AttentionArguments> long_sums(arguments, warp, softmax, output);
      long_sums.for_each_tile(range.begin, range.end, [&](uint32_t tile) {
        isa::barrier();  // this tile has arrived, and every warp has left the other stage
        long_sums.at_start_of_tile(tile - range.begin);
        const uint32_t first_key = range.tiles.first_key(tile);
        const auto descales =
            load_slot_descales<Tile>(params, work, range.live, first_key, max_page_table_idx);
        const auto row_inputs = logits.load_early(first_key);
        loader.start(next_pages, stage_of(tile + 1));
        next_pages = look_up(tile + 2);

        FMHA_NO_UNROLL
        for (int step = 0; step < Tile::kKeys; step += Tile::kStepKeys) {
          const uint32_t key = first_key + step;
          if (!warp.seen_by_any.overlaps(key, Tile::kStepKeys)) continue;
          const SharedAddress keys = stage_of(tile) + step * Tile::kKeyBytes;

          typename A::Scores scores = A::multiply_keys(queries, keys, warp.lane);
          logits.apply(scores, key, descales.key, row_inputs);
          auto corrections = softmax.exponentiate(scores, warp.lane);
          if (Tile::kTakesSlotDescales && params.cache.v_descale.per_slot) {
            softmax.descale(scores, descales.value, warp.lane, corrections);
          }
          corrections.apply(output);
          A::accumulate_values(output, scores, keys + Tile::kValuesOffset, warp.lane);
        }
        loader.finish(stage_of(tile + 1));
      });
      long_sums.finish();
    }
    write_results(warp, arguments.schedule, softmax, output);
  }
};

}  // namespace fmha
