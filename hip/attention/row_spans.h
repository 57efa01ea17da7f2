// The `key_spans` of a warp's rows. They wait in one or two registers, because only the steps at an edge need
// them.
#pragma once

#include "attention/lanes.h"
#include "attention/tile_scheduler.h"

namespace fmha {

// The least `begin` and the greatest `end` among the lanes.
FMHA_DEVICE KeyRange widest_across_lanes(KeyRange range) {
  FMHA_NO_UNROLL
  for (int bit = 1; bit < isa::kWarpLanes; bit *= 2) {
    const KeyRange other = shuffle_words(range, isa::thread_index() % isa::kWarpLanes ^ bit);
    range = {smaller(range.begin, other.begin), larger(range.end, other.end)};
  }
  return range;
}

// The smallest range that holds the spans of the lanes for which they `count`.
FMHA_DEVICE KeyRange hull_across_lanes(KeyRange span, bool counts) {
  return widest_across_lanes(counts ? span : KeyRange{UINT32_MAX, 0});
}

FMHA_DEVICE bool adds_keys(KeyRange span, const VisibleKeys& window) {
  return !span.is_empty() & ((span.begin < window.begin) | (span.end > window.end));
}

template <class Traits>
class RowSpans {
  static constexpr int kRows = Traits::kWarpM;
  static constexpr bool kFitsOneRegister = 2 * kRows <= Traits::kWarpSize;

 public:
  // Adds the spans to the keys that any and all of the warp's rows see.
  FMHA_DEVICE void read(const PrefillParams& params, const WorkItem& work, uint32_t first_row, uint32_t lane,
                        VisibleKeys& seen_by_any, VisibleKeys& seen_by_all) {
    const int token = query_row(params, work, first_row + lane % kRows).token;
    const KeyRange span = read_span<GlobalAddress>(params, work.request, token);
    const bool matters =
        adds_keys(span, visible_to_any<Traits::kChunkEdges>(params.window, work.request, token, token));
    if (!isa::any(matters)) return;

    if (matters) kept_ = {kFitsOneRegister && lane & kRows ? span.end : span.begin, span.end};
    if (first_row >= work.rows) return;  // but it needs the span to look up the keys of a list
    seen_by_any = uniform_words(seen_by_any.reaching(hull_across_lanes(span, matters)));
    // Within an image all rows have one span, and the steps inside it then need no mask.
    const KeyRange reversed = widest_across_lanes({span.end, span.begin}),
                   common{reversed.end, reversed.begin};
    const bool adjoins = (common.begin <= seen_by_all.end) & (common.end >= seen_by_all.begin);
    seen_by_all = uniform_words(adjoins ? seen_by_all.reaching(common) : seen_by_all);
  }

  FMHA_DEVICE bool exist_in_this_lane() const {
    // Opaque, or the comparison would hold two scalar registers through the loop.
    return Traits::kTakesKeySpans && isa::opaque(int(kFitsOneRegister ? kept_.begin : kept_.end)) != 0;
  }

  // All lanes must call these two together.

  FMHA_DEVICE bool exist() const { return Traits::kTakesKeySpans && isa::any(exist_in_this_lane()); }

  // `row` counts from the warp's first. The span may be empty if it adds nothing to the row's window.
  FMHA_DEVICE KeyRange of_row(int row) const {
    if constexpr (!Traits::kTakesKeySpans) return {};
    return {shuffle_word(kept_.begin, row),
            kFitsOneRegister ? shuffle_word(kept_.begin, row + kRows) : shuffle_word(kept_.end, row)};
  }

 private:
  KeyRange kept_{};  // of row `lane` % kRows. If one register is enough, the next kRows lanes have the ends.
};

}  // namespace fmha
