// A soft cap or ALiBi as part of every step, for the kernels that have one among their kInlinedFeatures. The
// work on a score comes in two halves, which a main loop may put between different MMAs.
#pragma once

#include "attention/score_mod.h"
#include "attention/softmax.h"

namespace fmha {

template <class Traits>
struct NoScoreMod {
  FMHA_DEVICE NoScoreMod(const Warp<Traits>&, const WorkItem&, const ScoreMod<Traits>&) {}

  FMHA_DEVICE void start_step(uint32_t) {}
  FMHA_DEVICE float first_half(float score, int) const { return score; }
  FMHA_DEVICE float second_half(float value) const { return value; }
  // After the last step.
  FMHA_DEVICE void finish(Softmax<Traits>&) const {}
};

// cap * tanh(s / cap) = 2 cap * u + cap, where u = -1 / (1 + e^(2 s / cap)). The softmax takes u as the score
// and 2 cap as its scale. It does not notice the constant, which is added to the rows' maxima at the end.
template <class Traits>
class InlinedSoftCap : public NoScoreMod<Traits> {
  static_assert(!(Traits::kFeatures & (kUnusualSoftCap | kAlibi | kSlotDescales)));

 public:
  FMHA_DEVICE InlinedSoftCap(const Warp<Traits>& warp, const WorkItem& work,
                             const ScoreMod<Traits>& score_mod)
      : NoScoreMod<Traits>(warp, work, score_mod),
        params_(warp.params),
        factor_(score_mod.scale() * (2 * kLog2e) / warp.params.soft_cap) {}

  FMHA_DEVICE float first_half(float score, int) const { return isa::exp2(score * factor_); }
  FMHA_DEVICE float second_half(float value) const { return isa::reciprocal(-1.0f - value); }

  FMHA_DEVICE void finish(Softmax<Traits>& softmax) const {
    softmax.add_to_logits(isa::multiply_unfused(kLog2e, isa::reloaded(params_).soft_cap));
  }

 private:
  const PrefillParams& params_;
  float factor_;
};

// The bias goes into the unscaled score. Where ScoreMod changes the scores, it applies ALiBi too, and the
// slope here is 0.
template <class Traits>
class InlinedAlibi : public NoScoreMod<Traits> {
  using Mma = MmaOf<Traits>;
  static_assert(Mma::Scores::kRows == 1);

 public:
  FMHA_DEVICE InlinedAlibi(const Warp<Traits>& warp, const WorkItem& work, const ScoreMod<Traits>& score_mod)
      : NoScoreMod<Traits>(warp, work, score_mod),
        slope_(score_mod.changes_scores() ? 0.0f : score_mod.load_slopes().of_row[0] / score_mod.scale()),
        position_(uint32_t(work.request.first_position) + warp.query_of(work, 0).token -
                  Mma::key_of(warp.lane, 0)) {}

  FMHA_DEVICE void start_step(uint32_t first_key) { ahead_ = float(int32_t(position_ - first_key)); }

  FMHA_DEVICE float first_half(float score, int column) const {
    return FMHA_MATH(fmaf)(-slope_, FMHA_MATH(fabsf)(pinned(ahead_ - float(Mma::key_of(0, column)))), score);
  }

 private:
  float slope_, ahead_;
  uint32_t position_;  // counted from the lane's first key in a step
};

template <class Traits>
using InlinedScoreMod =
    std::conditional_t<Traits::kInlinesSoftCap, InlinedSoftCap<Traits>,
                       std::conditional_t<Traits::kInlinesAlibi, InlinedAlibi<Traits>, NoScoreMod<Traits>>>;

}  // namespace fmha
