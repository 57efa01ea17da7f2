// Flash attention on Hopper. One warpgroup gathers pages and two multiply. A tile's softmax runs
// while the tile before it is multiplied by V, so turn t of the ring holds K of tile t and V of t - 1.
#pragma once

#include "attention/arguments.h"
#include "attention/long_sums.h"
#include "attention/queries.h"
#include "attention/scores.h"
#include "loaders/pages.h"

#if defined(FMHA_ISA_SM90A)
#include "mainloops/ring.h"

namespace fmha {

template <class Tile>
class WarpSpecialized {
  using A = Arch<Tile>;
  static_assert(Tile::kThreads == 3 * A::kGroupThreads && (Tile::kFeatures & ~kSoftCap) == 0);
  static constexpr int kProducerRegisters = Tile::kValueHeadSize > 128 ? 40 : 56;
  static constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;  // all start with 168

 public:
  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress shared, MaxPageTableIdx max_page_table_idx) {
    const int consumer_groups = ceil_div<int>(work.rows, A::kGroupRows);
    const Ring<Tile> ring(shared, consumer_groups * A::kGroupThreads);
    const KeyRange range = key_range(arguments.params, work, Tile::kKeys);
    const int group = isa::uniform(isa::thread_index() / A::kGroupThreads);
    if (group == Tile::kRows / A::kGroupRows) {
      isa::shrink_registers<kProducerRegisters>();
      // Without keys the table may have no entry at all.
      if (range.begin < range.end) produce(arguments, work, range, ring, max_page_table_idx);
    } else {
      isa::grow_registers<kConsumerRegisters>();
      if (group < consumer_groups) consume(arguments, work, range, ring, shared);
    }
  }

 private:
  static FMHA_DEVICE void produce(const AttentionArguments& arguments, const WorkItem& work,
                                  const KeyRange& range, const Ring<Tile>& ring,
                                  MaxPageTableIdx max_page_table_idx) {
    const auto look_up = [&](uint32_t turn) {
      return PageLookup<Tile>(arguments.params, work, range.tiles.first_key(range.begin + turn),
                              max_page_table_idx);
    };
    const uint32_t tiles = range.end - range.begin;
    typename Tile::template Loader<Tile> loader(arguments.params, work.kv_head, range.live,
                                                GlobalAddress(arguments.filler));
    PageLookup<Tile> pages = look_up(0), previous_pages = pages;
    for (uint32_t turn = 0; turn <= tiles; ++turn) {
      const SharedAddress stage = ring.wait_until_empty(turn);
      if (turn < tiles) loader.start_keys(pages, stage);
      if (turn > 0) loader.start_values(previous_pages, stage);
      previous_pages = pages;
      pages = look_up(turn + 1);
      loader.finish(stage);
      ring.publish(turn);
    }
  }

  static FMHA_DEVICE void consume(const AttentionArguments& arguments, const WorkItem& work,
                                  const KeyRange& range, const Ring<Tile>& ring, SharedAddress shared) {
    const Warp<Tile> warp(arguments.params, work);
    const uint32_t tiles = range.end - range.begin;
    typename A::Output output;
    OnlineSoftmax<Tile> softmax;
    if (tiles > 0) {
      const Logits<Tile> logits(warp, work);
      typename A::Queries queries(shared);
      load_queries(queries, warp, work, GlobalAddress(arguments.filler));
      ring.share_queries();

      typename A::Scores scores;
      typename A::Probabilities probabilities;
      const auto exponentiate = [&](uint32_t turn) {
        logits.apply(scores, range.tiles.first_key(range.begin + turn));
        return softmax.exponentiate(scores, warp.lane);
      };
      A::start_scores(scores, queries, ring.wait_until_full(0));
      A::template finish<0>(scores);
      ring.release(0);
      exponentiate(0);
      probabilities.set(scores);

      LongSums<Tile, AttentionArguments> long_sums(arguments, warp, softmax, output);
      const auto take_turn = [&](uint32_t turn) {
        const SharedAddress stage = ring.wait_until_full(turn);
        A::start_scores(scores, queries, stage);
        A::start_values(output, probabilities, stage);
        A::template finish<1>(scores);
        const auto corrections = exponentiate(turn);
        A::template finish<0>(output);
        ring.release(turn);
        corrections.apply(output);
        probabilities.set(scores);
      };
      long_sums.for_each_tile(1, tiles, take_turn);
      A::start_values(output, probabilities, ring.wait_until_full(tiles));
      A::template finish<0>(output);
      long_sums.finish();
    }
    write_results(warp, arguments.schedule, softmax, output);
  }
};

}  // namespace fmha
#endif
