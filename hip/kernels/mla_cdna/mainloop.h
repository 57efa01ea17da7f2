// Split-D flash attention on gfx942 and gfx950, for an output of 512 channels. Two warps have the same rows
// and half of the channels each. They add up their partial scores, and each then computes the same softmax:
//
//   matrix pipe   | S = Q K^T              |                          | O += P V                     |
//   the rest      | store V, load its next | add up S, find its max   | exp2, store K, load its next |
//
// A SIMD has one warp, so each GEMM is straight-line code in the order that WideHeadSchedule gives.
#pragma once

#include <utility>

#include "attention/accumulator_flush.h"
#include "attention/mask.h"
#include "attention/partial_scores.h"
#include "attention/queries.h"
#include "attention/score_mod.h"
#include "kernels/mla_cdna/config.h"
#include "kernels/mla_cdna/loader.h"
#include "kernels/mla_cdna/schedule.h"

namespace fmha {

template <class Traits>
class WideHeadLoop {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  using Schedule = WideHeadSchedule<Traits>;
  using Loader = typename Traits::template Loader<Traits>;
  static constexpr int kSteps = Traits::kBlockN / Traits::kStepN;
  static_assert(!Traits::kTakesAlibi && !Traits::kTakesSlotDescales && kSteps % Traits::kStages == 0);
  template <int kCount>
  using Sequence = std::make_integer_sequence<int, kCount>;

 public:
  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const Warp<Traits> warp(arguments.params, work);
    const TileRange range = tile_range<Traits>(arguments.params, work, Traits::kBlockN, smem);
    typename Mma::Output output;
    Softmax<Traits> softmax;
    // ROCm 7.0 would hold these zeros through the loop, if both cases ended in the same code.
    if (range.begin == range.end) return write_results(warp, arguments.schedule, softmax, output);
    WideHeadLoop(arguments, work, range, warp, smem, softmax, output, max_page_table_idx)
        .run(arguments, range);
    isa::barrier();  // one warp's partial results overwrite what another has flushed
    write_results(warp, isa::reloaded(arguments).schedule, softmax, output);
  }

 private:
  FMHA_DEVICE WideHeadLoop(const AttentionArguments& arguments, const WorkItem& work, const TileRange& range,
                           const Warp<Traits>& warp, SharedAddress smem, Softmax<Traits>& softmax,
                           typename Mma::Output& output, MaxPageTableIdx max_page_table_idx)
      : warp_(warp),
        smem_(smem),
        softmax_(softmax),
        output_(output),
        score_mod_(warp, work),
        mask_(warp),
        scale_(isa::in_scalar_register(pinned(score_mod_.softmax_scale()))),
        tested_scale_(Mma::Output::parked(score_mod_.changes_scores() || mask_.has_custom_mask() ? quiet_nan()
                                                                                                 : scale_)),
        partial_scores_(warp, smem + Traits::kScoresOffset),
        queries_(loaded_queries(warp, work, smem)),
        loader_({arguments.params, work, range, max_page_table_idx}, work, range, warp),
        gemms_(smem, warp.lane, warp.d_split()) {}

  static FMHA_DEVICE auto loaded_queries(const Warp<Traits>& warp, const WorkItem& work, SharedAddress smem) {
    typename Mma::Queries queries(smem);
    load_queries(queries, warp, work);
    return queries;
  }

  FMHA_DEVICE void run(const AttentionArguments& arguments, const TileRange& range) {
    AccumulatorFlush<Traits> flush(arguments, warp_, softmax_, output_);
    gemms_.wait_for_queries(queries_);
    loader_.resolve();
    loader_.rotate_keys();
    loader_.choose_step(0);
    FMHA_UNROLL
    for (int atom = 0; atom < Loader::kLoadsK; ++atom) loader_.replace_k(smem_, 0, atom), keep_load_order();
    if constexpr (Schedule::kStoresKEarly) loader_.choose_step(1);
    isa::barrier();
    read_operands<0>(Sequence<Schedule::read_before(0)>());

    flush.for_each_tile(range.begin, range.end, [&](uint32_t tile) {
      flush.at_start_of_tile(tile - range.begin, tile - range.begin);
      add_steps(Sequence<kSteps>());
      loader_.rotate_keys();
    });
    flush.finish();
  }

  template <int... kStep>
  FMHA_DEVICE void add_steps(std::integer_sequence<int, kStep...>) {
    (add_step<kStep>(), ...);
  }

  template <int kStep>
  FMHA_DEVICE void add_step() {
    issue_slots<kStep, 0>(Sequence<Schedule::kSlotsQk>());
    Scores scores = add_up_scores<kStep>();
    mask_and_rescale<kStep>(scores);
    scores_ = scores;
    exponentiate<Schedule::kSlotsQk - 1>();
    round_probabilities<Schedule::kSlotsQk>();
    gemms_.template arrange<Schedule::kSlotsQk>();
    issue_slots<kStep, Schedule::kSlotsQk>(Sequence<Schedule::kSlots - Schedule::kSlotsQk>());
  }

  template <int kStep>
  FMHA_DEVICE Scores add_up_scores() {
    Scores scores;
    for_each({0, Scores::kColumns}, [&](int i) { scores.value[i] = gemms_.score(i); });
    if constexpr (Traits::kScoresReplaceK) isa::barrier();  // every warp has left K
    partial_scores_.publish(scores);
    isa::keep_order();
    // The next addresses are made while those stores are on their way.
    constexpr int kLoadedStep = (kStep + 1 + Schedule::kStoresKEarly) % kSteps;
    if constexpr (kLoadedStep == 0) loader_.resolve();
    isa::keep_order();
    isa::barrier();  // all partial scores are there, V has arrived, and every warp has left K
    partial_scores_.reduce(scores, [&] {
      isa::keep_order();
      loader_.choose_step(kLoadedStep);
      read_operands<Schedule::kSlotsQk>(
          Sequence<Schedule::read_before(Schedule::kSlotsQk) - Schedule::kSlotsQk>());
      isa::keep_order();
    });
    return scores;
  }

  // One branch takes all that is rare, since a NaN exceeds any limit.
  template <int kStep>
  FMHA_DEVICE void mask_and_rescale(Scores& scores) {
    const bool in_step = warp_.lane % Traits::kBlockN / Traits::kStepN == kStep;
    const float scale =
        (in_step & !warp_.seen_by_all.contains(loader_.own_key())) ? quiet_nan() : tested_scale_;
    if (FMHA_RARELY(isa::any(softmax_.exceeds(softmax_.lane_max(scores, 0), scale, limit_)))) {
      if (isa::any(scale != scale)) {
        if (score_mod_.changes_scores()) score_mod_.scale_and_cap(scores, 1.0f);
        mask_.apply(scores, warp_.work(), GatheredKeys<Traits>(loader_.own_key(), kStep, warp_.lane));
      }
      step_.lane_max[0] = softmax_.lane_max(scores, 0);
      // Opaque, or what follows from these two would be held through the loop.
      softmax_.raise_row_max(scores, step_, isa::opaque(warp_.lane), pinned(scale_)).apply(output_);
      limit_ = softmax_.limit(0);
    }
  }

  template <int kStep, int kFirst, int... kIndex>
  FMHA_DEVICE void issue_slots(std::integer_sequence<int, kIndex...>) {
    (issue_slot<kStep, kFirst + kIndex>(), ...);
  }

  // One MFMA, and the work that issues while it runs.
  template <int kStep, int kSlot>
  FMHA_DEVICE void issue_slot() {
    constexpr int kNext = (kStep + 1) % kSteps;
    isa::keep_order();
    if constexpr (kSlot < Schedule::kSlotsQk) {
      gemms_.template gemm_qk<kSlot>(queries_);
    } else {
      gemms_.template gemm_pv<kSlot>(output_);
    }
    isa::keep_order();
    if constexpr (kSlot == Schedule::kFreeingSlot) isa::barrier();
    if constexpr (kSlot == Schedule::kArrivalSlot) {
      isa::barrier();
      gemms_.move(offset_of_stage(kNext) - offset_of_stage(kStep), 0);
    }
    if constexpr (kSlot + 1 != Schedule::kSlotsQk) {
      constexpr int kRead = Schedule::read_before(kSlot);
      read_operands<kRead>(Sequence<Schedule::read_before(kSlot + 1) - kRead>());
      gemms_.template arrange<kSlot + 1>();
      isa::keep_order();  // what follows fills the wait states between those permutes and their MFMA
    }
    if constexpr (kSlot >= Schedule::kSlotsQk) {
      if constexpr (kSlot > Schedule::kSlotsQk) round_probabilities<kSlot>();
      exponentiate<kSlot>();
      add_to_sum<kSlot>();
    }
    constexpr Columns kKeys{Schedule::stored_k(kSlot), Schedule::stored_k(kSlot + 1)};
    constexpr Columns kValues{Schedule::stored_v(kSlot), Schedule::stored_v(kSlot + 1)};
    for_each(kKeys, [&](int atom) { loader_.replace_k(smem_ + offset_of_stage(kNext), kNext, atom); });
    for_each(kValues, [&](int atom) { loader_.replace_v(smem_, kStep, atom); });
  }

  template <int kFirst, int... kIndex>
  FMHA_DEVICE void read_operands(std::integer_sequence<int, kIndex...>) {
    (gemms_.template read<(kFirst + kIndex) % Schedule::kSlots>(0), ...);
  }

  template <int kSlot>
  FMHA_DEVICE void exponentiate() {
    constexpr Columns kColumns{Schedule::exponentiated(kSlot), Schedule::exponentiated(kSlot + 1)};
    for_each(kColumns, [&](int i) {
      scores_.value[i] = isa::exp2(softmax_.exponent(scores_.value[i], scale_, step_.subtracted[0]));
    });
  }

  // Those of the slot before, since an instruction that needs a result at once has to wait.
  template <int kSlot>
  FMHA_DEVICE void round_probabilities() {
    constexpr Columns kPairs{Schedule::exponentiated(kSlot - 1) / 2, Schedule::exponentiated(kSlot) / 2};
    for_each(kPairs,
             [&](int i) { gemms_.set_probabilities(i, scores_.value[2 * i], scores_.value[2 * i + 1]); });
  }

  template <int kSlot>
  FMHA_DEVICE void add_to_sum() {
    constexpr Columns kColumns{Schedule::summed(kSlot), Schedule::summed(kSlot + 1)};
    for_each(kColumns, [&](int i) { sum_ = i ? sum_ + scores_.value[i] : scores_.value[i]; });
    if (kColumns.count()) isa::compute_by_here(sum_);
    if (kSlot == Schedule::kSlots - 1) softmax_.add_to_sum(0, sum_);
  }

  static constexpr int offset_of_stage(int step) { return step % Traits::kStages * Traits::kStageBytes; }

  const Warp<Traits>& warp_;
  const SharedAddress smem_;
  Softmax<Traits>& softmax_;
  typename Mma::Output& output_;
  const ScoreMod<Traits> score_mod_;
  const Mask<Traits> mask_;
  const float scale_, tested_scale_;
  const PartialScores<Traits> partial_scores_;
  typename Mma::Queries queries_;
  Loader loader_;
  MfmaStream<Traits> gemms_;

  Scores scores_;  // and then their probabilities
  typename Softmax<Traits>::Step step_{};
  float limit_ = softmax_.limit(0), sum_;
};

}  // namespace fmha
