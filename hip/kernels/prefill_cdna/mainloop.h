// Software-pipelined flash attention on gfx942 and gfx950. All other work issues while an MFMA runs.
//
//   matrix pipe   | S(n) = Q K(n)^T          | O += P(n - 1) V(n - 1)    |
//   vector pipe   | P(n - 1) = exp2 S(n - 1), and its sum   | max S(n)   | rarely: mask and rescale
//
// An iteration is straight-line code, in the order that MfmaSchedule gives. The first has no P and the last
// has no keys, so there is one more than there are steps. A tile's iterations share a stage and one barrier.
#pragma once

#include "attention/accumulator_flush.h"
#include "attention/inlined_score_mod.h"
#include "attention/mask.h"
#include "attention/queries.h"
#include "attention/score_mod.h"
#include "kernels/prefill_cdna/config.h"
#include "kernels/prefill_cdna/loader.h"
#include "kernels/prefill_cdna/schedule.h"

namespace fmha {

template <class Traits>
class PipelinedLoop {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  using Loader = typename Traits::template Loader<Traits>;
  using Schedule = MfmaSchedule<Traits>;
  static_assert(Traits::kStages == 2 && !Traits::kTakesSlotDescales && !Traits::kTakesCustomMask);
  static constexpr int kSteps = Schedule::kSteps;
  static constexpr int kInLastTile = -1;  // for a step's number, where it has no loads and no barrier
  using Slots = std::make_integer_sequence<int, Schedule::kSlots>;

 public:
  static FMHA_DEVICE void attend(const AttentionArguments& arguments, const WorkItem& work,
                                 SharedAddress smem, MaxPageTableIdx max_page_table_idx) {
    const PrefillParams& params = arguments.params;
    const TileRange range = tile_range<Traits>(params, work, Traits::kStepN, smem);  // of steps
    typename Mma::Output output;
    Softmax<Traits> softmax;
    // The compilers would put a single branch after the loop, and hold all that it needs until then.
    if (range.begin == range.end)
      write_results(Warp<Traits>(params, work), arguments.schedule, softmax, output);
    if (isa::in_scalar_register(range.end - range.begin) == 0) return;
    // The block starts with two round trips to memory, so all else is set up during the first.
    Loader loader({params, work, range, max_page_table_idx}, range);
    const Warp<Traits> warp(params, work);
    PipelinedLoop(work, range, warp, smem, loader, softmax, output).run(arguments);
    write_results(warp, arguments.schedule, softmax, output);
  }

 private:
  // Iteration n computes the scores of the work item's nth step.
  struct Iterations {
    uint32_t of_block, of_warp;
    UnmaskedRange unmasked;
  };

  FMHA_DEVICE PipelinedLoop(const WorkItem& work, const TileRange& range, const Warp<Traits>& warp,
                            SharedAddress smem, Loader& loader, Softmax<Traits>& softmax,
                            typename Mma::Output& output)
      : warp_(warp),
        range_(range),
        smem_(smem),
        softmax_(softmax),
        output_(output),
        score_mod_(warp, work),
        inlined_(warp, work, score_mod_),
        mask_(warp),
        slopes_(score_mod_.load_slopes()),
        scale_(isa::in_scalar_register(pinned(score_mod_.softmax_scale()))),
        iterations_(count_iterations(isa::any(score_mod_.changes_scores()))),
        loader_(loader),
        queries_(smem),
        gemms_(smem, warp.lane) {
    load_queries(queries_, warp, work);
    update_row(scores_, 0, [](float, int) { return -kInfinity; });
  }

  FMHA_DEVICE Iterations count_iterations(bool changes_scores) const {
    const uint32_t of_block = range_.end - range_.begin + 1;
    const auto [first, count] = mask_.unmasked_by_number(range_.tiles, changes_scores);
    const int seen =
        range_.tiles.count_before(ceil_div<uint32_t>(warp_.seen_by_any.end, Traits::kStepN)) - range_.begin;
    if constexpr (kStepsDescend<Traits>)
      return {of_block, seen > 0 ? of_block : 0, {range_.end - first - count, count}};
    // A warp can leave within a tile only when all do, since it has to reach the tile's barrier.
    const uint32_t of_warp = seen > 0 ? smaller<uint32_t>(ceil_div(seen + 1, kSteps) * kSteps, of_block) : 0;
    return {of_block, of_warp, {first - range_.begin, count}};
  }

  FMHA_DEVICE void run(const AttentionArguments& arguments) {
    AccumulatorFlush<Traits> flush(arguments, warp_, softmax_, output_);
    loader_.start();
    only_load(0);
    gemms_.wait_for_queries(queries_);
    read_first_operands(std::make_integer_sequence<int, Schedule::kReadAhead>());

    const uint32_t whole_tiles = iterations_.of_warp / kSteps;
    FMHA_NO_UNROLL
    for (uint32_t tile = 0, segment_end = flush.kSegmentTiles; tile < whole_tiles; ++tile) {
      if (FMHA_RARELY(tile == segment_end)) {
        park_scores();
        flush.flush();
        park_scores();
        segment_end += flush.kSegmentTiles;
      }
      add_tile(tile, std::make_integer_sequence<int, kSteps>());
    }
    // A loop that could be left within a tile would be compiled with copies of all its registers.
    FMHA_NO_UNROLL
    for (uint32_t step = 0; step < iterations_.of_warp % kSteps; ++step)
      iterate<kInLastTile>(whole_tiles, step, Slots());
    // Other warps see later keys, and need this one's share of the loads.
    for (uint32_t tile = whole_tiles; tile < iterations_.of_block / kSteps; ++tile) only_load(tile + 1);
    flush.finish();
    inlined_.finish(softmax_);
  }

  template <int... kStep>
  FMHA_DEVICE void add_tile(uint32_t tile, std::integer_sequence<int, kStep...>) {
    (iterate<kStep>(tile, kStep, Slots()), ...);
  }

  template <int kStep, int... kSlot>
  FMHA_DEVICE void iterate(uint32_t tile, int step, std::integer_sequence<int, kSlot...>) {
    // Of the two warps on a SIMD, the one that is behind goes first. Otherwise the younger would wait, and
    // then run alone.
    if constexpr (kSteps > 1 && kStep != kInLastTile) isa::set_priority<kSteps - 1 - kStep>();
    const uint32_t iteration = tile * kSteps + step;
    inlined_.start_step(first_key_of_step<Traits>(range_, iteration));
    (issue_slot<kStep, kSlot>(tile), ...);

    // One comparison decides on both the mask and the rescale, since a NaN exceeds any limit.
    const float scale =
        isa::in_scalar_register(iterations_.unmasked.contains(iteration) ? scale_ : quiet_nan());
    if (FMHA_RARELY(isa::any(softmax_.exceeds(step_.lane_max[0], scale, limit_)))) {
      // The last iteration's keys are hidden, NaN from the filler, or another split's, so they do no harm.
      const uint32_t first_key = first_key_of_step<Traits>(range_, iteration);
      score_mod_.apply(scores_, first_key, 1.0f, slopes_);
      mask_.apply(scores_, first_key);
      step_.lane_max[0] = softmax_.lane_max(scores_, 0);
      // Opaque, or what follows from these two would be held through the loop.
      softmax_.raise_row_max(scores_, step_, isa::opaque(warp_.lane), pinned(scale_)).apply(output_);
      limit_ = softmax_.limit(0);
    }
  }

  // One MFMA of Q.K or of P.V, and the parts of the softmax and of the loads that issue while it runs.
  template <int kStep, int kSlot>
  FMHA_DEVICE void issue_slot(uint32_t tile) {
    isa::keep_order();
    if constexpr (kSlot < MfmaStream<Traits>::kSlotsQk) {
      gemms_.template gemm_qk<kSlot>(queries_);
    } else {
      gemms_.template gemm_pv<kSlot>(output_);
    }
    isa::keep_order();
    read_operands<kStep, kSlot + Schedule::kReadAhead>(tile);
    gemms_.template arrange<kSlot + 1>();
    advance_softmax<kSlot>();
    if constexpr (constexpr int kTask = Schedule::loader_task(kStep, kSlot); kTask >= 0) {
      loader_.template run_task<kTask>(stage_of(tile + 1), tile + 1);
    }
  }

  template <int kSlot>
  FMHA_DEVICE void advance_softmax() {
    constexpr Columns kRoundings = Schedule::roundings(kSlot), kExponents = Schedule::exponents(kSlot),
                      kExponentials = Schedule::exponentials(kSlot), kSums = Schedule::sums(kSlot),
                      kMaxima = Schedule::maxima(kSlot);
    float* const p = probabilities_;
    float& max = step_.lane_max[0];
    for_each(kRoundings, [&](int i) { i % 2 ? gemms_.set_probabilities(i / 2, p[i - 1], p[i]) : void(); });
    for_each(kExponents,
             [&](int i) { p[i] = softmax_.exponent(scores_.get(0, i), scale_, step_.subtracted[0]); });
    for_each(kExponentials, [&](int i) { p[i] = isa::exp2(p[i]); });
    for_each(kSums, [&](int i) { sum_ = i ? sum_ + p[i] : p[i]; });
    if constexpr (Traits::kInlinedFeatures != 0) {
      constexpr Columns kFirstHalves = Schedule::score_mods(kSlot),
                        kSecondHalves = Schedule::score_mods(kSlot - 1);
      for_each(kSecondHalves, [&](int i) { scores_.value[i] = inlined_.second_half(scores_.value[i]); });
      for_each(kFirstHalves, [&](int i) { scores_.value[i] = inlined_.first_half(gemms_.score(i), i); });
    } else {
      for_each(kMaxima, [&](int i) { scores_.value[i] = gemms_.score(i); });
    }
    for_each(kMaxima, [&](int i) { max = isa::max(max, scores_.value[i]); });
    if (kSums.count()) isa::compute_by_here(sum_);
    if (kMaxima.count()) isa::compute_by_here(max);
    if (kSlot == Schedule::kSlots - 1) softmax_.add_to_sum(0, sum_);
  }

  // Starts the reads of LDS for a later slot, which may lie in the next iteration.
  template <int kStep, int kSlot>
  FMHA_DEVICE void read_operands(uint32_t tile) {
    constexpr bool kInNext = kSlot >= Schedule::kSlots, kStartsNext = kSlot == Schedule::kSlots;
    if (kStartsNext && kStep == kInLastTile) gemms_.move(0, 1);
    if (kStartsNext && kStep == kSteps - 1) {
      switch_stages();
      gemms_.move(tile % Traits::kStages ? -Traits::kStageBytes : Traits::kStageBytes, 0);
    }
    gemms_.template read<kSlot % Schedule::kSlots>(kStep == kInLastTile ? 0 : (kStep + kInNext) % kSteps);
  }

  template <int... kSlot>
  FMHA_DEVICE void read_first_operands(std::integer_sequence<int, kSlot...>) {
    (gemms_.template read<kSlot>(0), ...);
  }

  FMHA_DEVICE void only_load(uint32_t tile) {
    loader_.run_all_tasks(stage_of(tile), tile);
    switch_stages();
  }

  // After this the next stage has arrived, and every warp has read all that it needs of this one.
  FMHA_DEVICE void switch_stages() {
    loader_.finish();
    isa::barrier();
  }

  // Between two calls they wait in AGPRs, for the compilers that must bring all the output out of those.
  FMHA_DEVICE void park_scores() {
    if constexpr (Traits::Arch::kResultsInAgprs) {
      FMHA_UNROLL
      for (float& score : scores_.value) score = Mma::Output::parked(score);
    }
  }

  FMHA_DEVICE SharedAddress stage_of(uint32_t tile) const {
    return smem_ + tile % Traits::kStages * Traits::kStageBytes;
  }

  const Warp<Traits>& warp_;
  const TileRange& range_;
  const SharedAddress smem_;
  Softmax<Traits>& softmax_;
  typename Mma::Output& output_;
  const ScoreMod<Traits> score_mod_;
  InlinedScoreMod<Traits> inlined_;
  const Mask<Traits> mask_;
  const typename ScoreMod<Traits>::Slopes slopes_;
  const float scale_;
  const Iterations iterations_;
  Loader& loader_;
  typename Mma::Queries queries_;
  MfmaStream<Traits> gemms_;

  Scores scores_;  // of the iteration before
  typename Softmax<Traits>::Step step_{};
  // Without this, ROCm 7.2 spills two registers in fp16 at D = 256, where tiles wait in registers.
  static constexpr bool kParksLimit = !Traits::Arch::kHasAsyncCopy && Traits::kType == DType::f16;
  float limit_ = kParksLimit ? Mma::Output::parked(softmax_.limit(0)) : softmax_.limit(0);
  float probabilities_[Scores::kColumns], sum_;
};

}  // namespace fmha
