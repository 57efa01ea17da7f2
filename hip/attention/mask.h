// Sets the score of each hidden key to -inf: for the causal mask, the sliding window, chunks, spans, a
// custom mask and `attn_mask`. It selects and never adds -inf, since a hidden key's score may be NaN.
#pragma once

#include "attention/score_mod.h"
#include "attention/tile_range.h"

namespace fmha {

// The steps of a prefill in which all of a warp's rows see all the keys. One comparison then stands for
// all the tests of Mask and ScoreMod. It may miss such a step among the sinks.
struct UnmaskedRange {
  uint32_t first, count;

  FMHA_DEVICE bool contains(uint32_t step) const { return step - first < count; }
};

template <class Traits>
class Mask {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  static constexpr int kRows = Scores::kRows;
  static constexpr uint32_t kStepN = Traits::kStepN;

 public:
  // A step's part of the custom mask.
  struct Bits {
    uint32_t of_row[kRows];  // a bit for each column
  };

  FMHA_DEVICE explicit Mask(const Warp<Traits>& warp) : warp_(warp), params_(warp.params) {}

  // Where a step is named by its first key. The range is empty if an option has work in every step.
  FMHA_DEVICE UnmaskedRange unmasked_by_first_key(const ScoreMod<Traits>& score_mod) const {
    const bool has_v_descales =
        Traits::kTakesSlotDescales && !Traits::kInlinesSlotDescales && params_.cache.v_descale.per_slot;
    const bool is_empty = score_mod.changes_scores() || has_custom_mask() || has_v_descales;
    // A list's keys are checked one by one, as they are looked up.
    if (has_key_lists<Traits>(params_)) return {0, is_empty ? 0 : UINT32_MAX};
    const uint32_t first = warp_.seen_by_all.begin, keys = warp_.seen_by_all.end - first;
    return {first, keys < kStepN || is_empty ? 0 : keys - kStepN + 1};
  }

  // Where a step is named by its number among `steps`.
  FMHA_DEVICE UnmaskedRange unmasked_by_number(const KeyTiles& steps, bool is_empty) const {
    static_assert(!Traits::kTakesCustomMask);
    const VisibleKeys& all = warp_.seen_by_all;
    const int first = steps.count_before(ceil_div(all.begin, kStepN)),
              end = steps.count_before(all.end / kStepN);
    return {uint32_t(first), uint32_t(is_empty ? 0 : larger(end - first, 0))};
  }

  FMHA_DEVICE bool has_custom_mask() const {
    return Traits::kTakesCustomMask && params_.batch.mask_indptr.present;
  }

  // Reloaded, or ROCm 7.2 would hold it in two scalar registers and spill.
  FMHA_DEVICE bool has_attn_mask() const {
    return Traits::kTakesAttnMask && isa::reloaded(params_).attn_mask.present;
  }

  // A main loop calls this early if Warp::prefetches_row_inputs says so, and otherwise `apply` does.
  FMHA_DEVICE Bits load_bits(uint32_t first_key) const {
    Bits bits{};
    if (has_custom_mask()) {
      const WorkItem work = warp_.work();
      const PrefillParams& params = isa::reloaded(params_);  // most calls never need the mask's fields
      const ConsecutiveKeys<Traits> keys(first_key, warp_.lane);
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const CustomMaskRow is_visible(params, work.request, warp_.query_of(work, row).token);
        // Four loads at a time: the addresses of all would not fit in registers.
        FMHA_NO_UNROLL
        for (int first = 0; first < Scores::kColumns; first += 4) {
          FMHA_UNROLL
          for (int i = 0; i < 4; ++i)
            bits.of_row[row] |= uint32_t(is_visible(keys[first + i])) << (first + i);
        }
      }
    }
    return bits;
  }

  FMHA_DEVICE void apply(Scores& scores, uint32_t first_key, Bits bits = {}) const {
    static_assert(!Traits::kTakesAttnMask);
    if (has_custom_mask()) {
      if constexpr (!Traits::Arch::kLoadsReturnInOrder) bits = load_bits(first_key);
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row)
        keep_if(scores, row, [&](int column) { return bits.of_row[row] >> column & 1; });
    }
    if (FMHA_RARELY(!warp_.seen_by_all_at_edge().covers(first_key, kStepN))) {
      if (FMHA_RARELY(warp_.spans.exist())) {
        apply_window_and_spans(scores, warp_.work(),
                               ConsecutiveKeys<Traits>(first_key, isa::opaque(warp_.lane)));
      } else {
        apply_window(scores, first_key);
      }
    }
  }

  // All that a warp needs if it has neither spans nor a custom mask. A step seldom lies at more than one
  // edge, and each edge costs a comparison and a selection per score.
  FMHA_DEVICE void apply_window(Scores& scores, uint32_t first_key) const {
    if (first_key + kStepN > warp_.seen_by_all_at_edge().end) {
      hide(scores, first_key, [](int key, Edges edges) { return key >= edges.end; });
    }
    // An empty range does not tell where the last row's window begins.
    const VisibleKeys all = warp_.seen_by_all_at_edge();
    if (first_key >= all.begin && all.begin < all.end) return;
    if (isa::reloaded(params_).window.sink_tokens == 0) {
      hide(scores, first_key, [](int key, Edges edges) { return key < edges.begin; });
    } else {
      hide(scores, first_key,
           [](int key, Edges edges) { return (key < edges.begin) & (key >= edges.sink_end); });
    }
  }

  // For a step whose keys may be any. `keys[column]` gives them.
  template <class Keys>
  FMHA_DEVICE void apply(Scores& scores, const WorkItem& work, const Keys& keys) const {
    if (has_attn_mask()) apply_attn_mask(scores, work, keys);  // first, so that the others hide a NaN in it
    if (has_custom_mask()) {
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const CustomMaskRow is_visible(isa::reloaded(params_), work.request, warp_.query_of(work, row).token);
        update_row(scores, row, [&](float score, int column) {
          return pinned(is_visible(keys[column]) ? score : -kInfinity);
        });
      }
    }
    apply_window_and_spans(scores, work, keys);
  }

  // For a step of a list whose keys have been checked against the window already.
  template <class IsListed>
  static FMHA_DEVICE void keep_listed(Scores& scores, IsListed is_listed) {
    FMHA_UNROLL
    for (int column = 0; column < Scores::kColumns; ++column) {
      const bool keeps = is_listed(column);
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row)
        scores.set(row, column, keeps ? scores.get(row, column) : -kInfinity);
    }
  }

 private:
  class CustomMaskRow {
   public:
    FMHA_DEVICE CustomMaskRow(const PrefillParams& params, const Request& request, int token)
        : stride_(params.custom_mask_stride),
          first_(GlobalAddress(params.custom_mask) +
                 (request.mask_start + int64_t{token} * request.kv_len) * stride_),
          kv_len_(request.kv_len) {}

    // A key past the request's end reads the last entry. The window hides it anyway.
    FMHA_DEVICE bool operator()(uint32_t key) const {
      return load<uint8_t>(first_ + smaller(key, kv_len_ - 1) * stride_) != 0;
    }

   private:
    int64_t stride_;
    GlobalAddress first_;
    uint32_t kv_len_;
  };

  // A row's VisibleKeys, counted from the lane's first key.
  struct Edges {
    int sink_end, begin, end;
  };

  template <class IsVisible>
  static FMHA_DEVICE void keep_if(Scores& scores, int row, IsVisible is_visible) {
    update_row(scores, row, [&](float score, int column) { return is_visible(column) ? score : -kInfinity; });
  }

  // Reloaded, since only the steps at an edge need the window.
  FMHA_DEVICE VisibleKeys window_of(const WorkItem& work, int row) const {
    const int token = warp_.query_of(work, row).token;
    return visible_to_any<Traits::kChunkEdges>(isa::reloaded(params_).window, work.request, token, token);
  }

  // The scores must be scaled already. A key past the request's end reads the last entry.
  template <class Keys>
  FMHA_DEVICE void apply_attn_mask(Scores& scores, const WorkItem& work, const Keys& keys) const {
    const AttnMaskView& mask = isa::reloaded(params_).attn_mask;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const QueryRow query = warp_.query_of(work, row);
      const auto entries = mask.row_at<GlobalAddress>(work.request.index, query.head, query.token);
      update_row(scores, row, [&](float score, int column) {
        const float bias = mask.bias_at(entries, smaller(keys[column], work.request.kv_len - 1));
        return pinned(bias == -kInfinity ? bias : score + bias);
      });
    }
  }

  template <class Keys>
  FMHA_DEVICE void apply_window_and_spans(Scores& scores, const WorkItem& work, const Keys& keys) const {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const VisibleKeys window = window_of(work, row);
      const KeyRange span = warp_.spans.of_row(warp_.tile_row(row) - warp_.first_row);
      update_row(scores, row, [&](float score, int column) {
        const uint32_t key = keys[column];
        const bool is_visible = window.contains(key) | span.contains(key);
        const float masked = is_visible ? score : -kInfinity;
        return Traits::kTakesKeyLists ? pinned(masked) : masked;  // beside gathered keys, registers are short
      });
    }
  }

  template <class IsHidden>
  FMHA_DEVICE void hide(Scores& scores, uint32_t first_key, IsHidden is_hidden) const {
    const WorkItem work = warp_.rows_of_work();
    const uint32_t own = ConsecutiveKeys<Traits>(first_key, warp_.lane).first();
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const VisibleKeys keys = window_of(work, row);
      const Edges edges{int(keys.sink_end - own), int(keys.begin - own), int(keys.end - own)};
      update_row(scores, row, [&](float score, int column) {
        return is_hidden(Mma::key_of(0, column), edges) ? -kInfinity : score;
      });
    }
  }

  const Warp<Traits>& warp_;
  const PrefillParams& params_;
};

}  // namespace fmha
