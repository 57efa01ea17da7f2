// What changes a dot product on its way to the softmax: the scale, K's descales, the soft cap and ALiBi.
//
// Most calls have only a positive scale, which the softmax applies for free in its exponent. So this leaves
// out one positive factor, `softmax_scale`, and in those calls it does nothing.
//
// Any other change lies behind a branch, unless it is one of the kernel's kInlinedFeatures.
#pragma once

#include "attention/step_keys.h"

namespace fmha {

FMHA_DEVICE float hyperbolic_tangent(float x) {
  // The closed form cancels near 0, and a large cap would magnify that.
  const float square = x * x;
  const float series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  const float closed = 1.0f - 2.0f * isa::reciprocal(isa::exp2(x * (2 * kLog2e)) + 1.0f);
  return square < 1.0f / 16 ? series : closed;
}

template <class Traits>
class ScoreMod {
  using Scores = typename MmaOf<Traits>::Scores;
  static constexpr int kRows = Scores::kRows;

 public:
  struct Slopes {
    float of_row[kRows];
  };

  FMHA_DEVICE ScoreMod(const Warp<Traits>& warp, const WorkItem& work) : warp_(warp), params_(warp.params) {
    const int request = work.request.index, head = work.kv_head;
    scale_ = params_.softmax_scale * params_.q_descale.of_request<GlobalAddress>(request, head) *
             params_.cache.k_descale.of_request<GlobalAddress>(request, head);
    // An inlined ALiBi has its distances in 32 bits, and does not move a row that lies outside its keys.
    const int64_t first = work.request.first_position;
    has_extreme_positions_ =
        Traits::kInlinesAlibi && (first < 0 || first + work.request.q_len > work.request.kv_len);
    if constexpr (Warp<Traits>::kSavesRegisters) {
      const Options own = options();
      packed_options_ =
          isa::uniform(own.changes_scores | own.key_descales << 1 | own.soft_cap << 2 | own.alibi << 3);
    }
  }

  // In base 2.
  FMHA_DEVICE float softmax_scale() const {
    if constexpr (Traits::kInlinesSoftCap) return 2 * kLog2e * params_.soft_cap;
    return (changes_scores() ? 1.0f : scale_) * kLog2e;
  }

  // The softmax's scale must keep the scores' order and the mask's -inf, which zero and negative scales do
  // not, and have a reciprocal. Under `batch_invariant`, slopes of 0 and descales of 1 must round as none do.
  FMHA_DEVICE bool changes_scores() const {
    if constexpr (Traits::kInlinesSoftCap) return false;
    return !((scale_ > 0x1p-64f) & (scale_ < 0x1p64f)) | has_key_descales() | has_soft_cap() |
           (Traits::kInlinesAlibi ? has_extreme_positions_ : has_alibi()) |
           (Traits::kTakesBatchInvariant && params_.batch_invariant) |
           (Traits::kTakesAttnMask && params_.attn_mask.is_additive);
  }

  FMHA_DEVICE bool has_alibi() const { return Traits::kTakesAlibi && params_.alibi_slopes.data; }

  // A main loop calls this early if Warp::prefetches_row_inputs says so, and otherwise `apply` does.
  FMHA_DEVICE Slopes load_slopes() const {
    Slopes slopes{};
    if (has_alibi()) {
      const WorkItem work = warp_.work();
      const HeadsView& view = isa::reloaded(params_).alibi_slopes;  // most calls never need its fields
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        slopes.of_row[row] =
            load<float>(view.at<GlobalAddress>(work.request.index, warp_.query_of(work, row).head));
      }
    }
    return slopes;
  }

  // If K has a descale for each slot, lane l passes that of key `first_key` + l % 32.
  FMHA_DEVICE void apply(Scores& scores, uint32_t first_key, float k_descale = 1.0f,
                         Slopes slopes = {}) const {
    if constexpr (Traits::kInlinesSoftCap) return;
    const Options options = unpacked_options();
    if (FMHA_RARELY(options.changes_scores)) {
      scale_and_cap(scores, k_descale, options);
      if (Traits::kTakesAlibi && options.alibi) {
        if constexpr (!Traits::Arch::kLoadsReturnInOrder) slopes = load_slopes();
        add_alibi(scores, warp_.work(), ConsecutiveKeys<Traits>(first_key, warp_.lane), slopes);
      }
    }
  }

  // These two are `apply` for a loop that gathers its keys, and so learns them only where it must.

  FMHA_DEVICE void scale_and_cap(Scores& scores, float k_descale) const {
    scale_and_cap(scores, k_descale, options());
  }

  template <class Keys>
  FMHA_DEVICE void add_alibi(Scores& scores, const WorkItem& work, const Keys& keys,
                             const Slopes& slopes) const {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto distance =
          keys.distances_from(alibi_position(work.request, warp_.query_of(work, row).token,
                                             Traits::kTakesBatchInvariant && params_.batch_invariant));
      update_row(scores, row, [&](float score, int column) {
        return score - slopes.of_row[row] * FMHA_MATH(fabsf)(distance(column));
      });
    }
  }

  // All of the scale, whether or not the softmax applies it.
  FMHA_DEVICE float scale() const { return scale_; }

 private:
  struct Options {
    bool changes_scores, key_descales, soft_cap, alibi;
  };

  FMHA_DEVICE Options options() const {
    return {changes_scores(), has_key_descales(), has_soft_cap(), has_alibi()};
  }

  // The compilers would hold each of the four through the main loop, on AMD in two scalar registers.
  FMHA_DEVICE Options unpacked_options() const {
    if constexpr (Warp<Traits>::kSavesRegisters) {
      const int bits = isa::uniform(isa::opaque(packed_options_));
      return {bool(bits & 1), bool(bits & 2), bool(bits & 4), bool(bits & 8)};
    } else {
      return options();
    }
  }

  FMHA_DEVICE void scale_and_cap(Scores& scores, float k_descale, Options options) const {
    multiply(scores, scale_);
    if (kAppliesKeyDescales && options.key_descales) scale_by_key<Traits>(scores, k_descale, warp_.lane);
    if (Traits::kTakesSoftCap && options.soft_cap) cap(scores);
  }

  static constexpr bool kAppliesKeyDescales = Traits::kTakesSlotDescales && !Traits::kInlinesSlotDescales;

  FMHA_DEVICE bool has_key_descales() const {
    return kAppliesKeyDescales && params_.cache.k_descale.per_slot;
  }
  FMHA_DEVICE bool has_soft_cap() const { return Traits::kTakesSoftCap && params_.soft_cap > 0; }

  // Unfused, so that a key's bits do not depend on whether a mask comes between this and the next sum.
  static FMHA_DEVICE void multiply(Scores& scores, float factor) {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      update_row(scores, row, [&](float score, int) { return isa::multiply_unfused(score, factor); });
    }
  }

  FMHA_DEVICE void cap(Scores& scores) const {
    // A loop that interleaves its MMAs has no register to keep the inverse in.
    const float cap = params_.soft_cap, inverse = 1.0f / (Traits::kInterleavesMmas ? pinned(cap) : cap);
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      update_row(scores, row, [&](float score, int) { return cap * hyperbolic_tangent(score * inverse); });
    }
  }

  const Warp<Traits>& warp_;
  const PrefillParams& params_;
  float scale_;
  bool has_extreme_positions_;
  int packed_options_;
};

}  // namespace fmha
