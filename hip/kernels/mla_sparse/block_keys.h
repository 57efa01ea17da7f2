// The range that a block's main loop covers. It counts indices: an index is a key's position, or with
// `key_indices` a position in the list of the block's one token.
#pragma once

#include "attention/warp.h"
#include "core/spans_and_lists.h"

namespace fmha {

template <class Traits>
class BlockKeys {
 public:
  // All threads make this together. A span is read once and shared, since the caller may be rewriting it,
  // and warps that disagreed on the number of tiles would hang at a barrier.
  FMHA_DEVICE BlockKeys(const Warp<Traits>& warp, const WorkItem& work, SharedAddress smem)
      : warp_(warp), spans_(smem + Traits::kSpansOffset) {
    const PrefillParams& params = warp.params;
    const int first = query_row(params, work, 0).token, last = query_row(params, work, work.rows - 1).token;
    indices_ = visible_to_any(params.window, work.request, first, last);
    if (has_spans()) {
      const uint32_t row = isa::thread_index();
      if (row < Traits::kBlockM) {
        const KeyRange span =
            read_span<GlobalAddress>(params, work.request, query_row(params, work, row).token);
        store(spans_ + row * sizeof(KeyRange), bit_cast<Words<2>>(span));
      }
      isa::barrier();
      SpannedKeys keys{indices_, {}};
      FMHA_NO_UNROLL
      for (uint32_t each = 0; each < work.rows; ++each) keys.add(span_of(each));
      indices_ = {uniform(keys.hull.sink_end), uniform(keys.hull.begin), uniform(keys.hull.end)};
      gap_ = {uniform(keys.gap.begin), uniform(keys.gap.end)};
    }
    if (has_list()) indices_ = {0, 0, KeyList<GlobalAddress>::length(params, work.request)}, gap_ = {};
    indices_of_warp_ = warp.seen_by_any;
    if ((has_spans() || has_list()) && warp.first_row < work.rows) indices_of_warp_ = indices_;
  }

  FMHA_DEVICE bool has_list() const { return isa::reloaded(warp_.params).key_lists.blocks.present; }

  FMHA_DEVICE VisibleKeys indices() const { return indices_; }
  FMHA_DEVICE KeyRange gap() const { return gap_; }

  // Whether any of the warp's rows may see the step that starts at this index.
  FMHA_DEVICE bool concerns_warp(uint32_t first_index) const {
    return Traits::kWarpsM == 1 || indices_of_warp_.overlaps(first_index, Traits::kStepN);
  }

  // For a listed key. All rows are then of one token.
  FMHA_DEVICE bool is_visible(uint32_t key) const {
    return warp_.seen_by_all.contains(key) | span_of(0).contains(key);
  }

  FMHA_DEVICE KeyRange span_of(uint32_t tile_row) const {
    return has_spans() ? bit_cast<KeyRange>(load<Words<2>>(spans_ + tile_row * sizeof(KeyRange)))
                       : KeyRange{};
  }

 private:
  FMHA_DEVICE bool has_spans() const {
    return Traits::kTakesKeySpans && isa::reloaded(warp_.params).key_spans.firsts.present;
  }

  static FMHA_DEVICE uint32_t uniform(uint32_t value) { return isa::uniform(value); }

  const Warp<Traits>& warp_;
  SharedAddress spans_;
  VisibleKeys indices_, indices_of_warp_;
  KeyRange gap_{};
};

}  // namespace fmha
