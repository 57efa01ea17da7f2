// Keeps a long row's sums from drifting, with one register and no scratch.
//
// A term that is added to an fp32 sum of a million others loses most of its digits. So after each segment
// of keys the accumulators are flushed, and go on from the small remainder:
//
//   sum of P           = 2^(flushed_lse - row_max)        + the accumulator
//   weighted sum of V  = 2^(flushed_lse - row_max) * mean + the accumulator
//
// `flushed_lse` is about the row's lse so far, in base 2. `mean` is its output so far, rounded to bf16, and
// waits where the result will go. What the rounding drops stays in the accumulator, so nothing is lost.
#pragma once

#include "attention/arguments.h"
#include "attention/epilogue.h"

namespace fmha {

template <class Traits>
class AccumulatorFlush {
  using Mma = MmaOf<Traits>;
  using Output = typename Mma::Output;

 public:
  // A lane adds to its sum of probabilities once a step, and 128 additions cost at most 2^-17 of it.
  static constexpr uint32_t kSegmentTiles = 128 * Traits::kStepN / Traits::kBlockN;

  FMHA_DEVICE AccumulatorFlush(const AttentionArguments& arguments, const Warp<Traits>& warp,
                               Softmax<Traits>& softmax, Output& output)
      : arguments_(arguments), warp_(warp), softmax_(softmax), output_(output) {}

  // Calls `add_tile(tile)` for the tiles [begin, end). That must call `at_start_of_tile`.
  template <class AddTile>
  FMHA_DEVICE void for_each_tile(uint32_t begin, uint32_t end, AddTile add_tile) {
    if constexpr (!Traits::kLoopsOverSegments) {
      for (uint32_t tile = begin; tile < end; ++tile) add_tile(tile);
    } else {
      for (uint32_t tile = begin; tile < end;) {
        // Without a scalar register for this, the loop counts from the end. clang would fuse such loops.
        const uint32_t segment_end = smaller(tile + kSegmentTiles, end);
        FMHA_NO_UNROLL
        do {
          add_tile(tile);
        } while (Traits::Arch::kHasScalarRegisters ? ++tile < segment_end
                                                   : (end - ++tile) % kSegmentTiles != 0);
        if (tile < end) exchange<true>();
      }
    }
  }

  // For a main loop that does without `for_each_tile`: call it after each kSegmentTiles but the last.
  FMHA_DEVICE void flush() { exchange<true>(); }

  // `number` rises by one from tile to tile, but for a jump after the sinks.
  FMHA_DEVICE void at_start_of_tile(uint32_t tiles_before, uint32_t number) {
    const bool due = !Traits::kLoopsOverSegments && number % kSegmentTiles == 0 && tiles_before > 0;
    if constexpr (Traits::Arch::kResultsInAgprs && Traits::kHeadDimV > 128) {
      if (due) exchange<true>();  // told that this is rare, ROCm 7.0 spills vector registers
    } else {
      if (FMHA_RARELY(due)) exchange<true>();
    }
  }

  // The same, for a kernel that takes `batch_invariant`. Segments lie at fixed keys, and a row is flushed
  // once after each in which its sum has grown. So its bits depend neither on the other rows, nor on whether
  // a window, a span or a mask hides the keys in between.
  FMHA_DEVICE void at_start_of_invariant_tile(const KeyTiles& tiles, uint32_t tile, uint32_t tiles_before) {
    const auto segment_of = [&](uint32_t each) {
      return tiles.first_key(each) / (kSegmentTiles * Traits::kBlockN);
    };
    if (FMHA_RARELY(segment_of(tile) != segment_of(tile - 1) && tiles_before > 0)) exchange<true>();
  }

  // Adds what was flushed back to the accumulators.
  FMHA_DEVICE void finish() {
    // In another batch the loop may go on to a later segment, and flush the last one.
    if constexpr (Traits::kTakesBatchInvariant) {
      if (isa::reloaded(arguments_).params.batch_invariant) exchange<true>();
    }
    if (isa::any(flushed_lse_ != -kInfinity)) exchange<false>();
  }

 private:
  static_assert(Output::kRows * (1 + Traits::kTakesBatchInvariant) <= Mma::kLanesPerRow, "see flushed_lse_");
  static constexpr int kAdjacent = Mma::kAdjacentChannels;
  using Means = Words<kAdjacent / 2>;

  // A lane's share of one row of `mean`. No other lane touches it until the results are written.
  struct MeanRow {
    GlobalAddress first;
    int channels;  // from `first` on

    // Opaque, or each column's channel would be kept, in a scalar register that the main loop needs.
    FMHA_DEVICE bool has(int column) const { return isa::opaque(channels - Mma::channel_of(0, column)) > 0; }
    FMHA_DEVICE GlobalAddress of(int column) const { return first + Mma::channel_of(0, column) * 2; }
  };

  // Takes back what was flushed and, if `kFlushes`, flushes the new total. It recurses over the
  // lane's rows since nvcc will not unroll so long a loop, and would then keep the output in
  // scratch memory.
  template <bool kFlushes, int kRow = 0>
  FMHA_DEVICE void exchange() {
    output_.pin();
    const uint32_t lane = isa::opaque(warp_.lane);  // or what follows from it would be held through the loop
    const SoftmaxState state = softmax_.total(kRow, lane);
    const bool keeps_lse = Mma::lane_in_row(lane) == kRow;
    const bool keeps_remainder =
        Traits::kTakesBatchInvariant && Mma::lane_in_row(lane) == Output::kRows + kRow;
    const bool idle = Traits::kTakesBatchInvariant && kFlushes &&
                      state.sum == softmax_.max_across_row(keeps_remainder ? flushed_lse_ : -kInfinity, lane);
    const float old_lse = softmax_.max_across_row(keeps_lse ? flushed_lse_ : -kInfinity, lane);
    const float max = safe_row_max(state.max), old_weight = idle ? 0.0f : isa::exp2(old_lse - max);
    const float lse = kFlushes && !idle ? lse_of(max, old_weight + state.sum) : -kInfinity;
    const float weight = kFlushes ? isa::exp2(lse - max) : 0.0f;
    const float remainder = (old_weight - weight) + state.sum;
    if (!idle) softmax_.set_total_sum(kRow, lane, remainder);
    flushed_lse_ = Output::parked(keeps_remainder ? remainder : keeps_lse && !idle ? lse : flushed_lse_);

    const float inverse_scale = isa::reciprocal(softmax_.output_scale(kRow));
    const MeanRow means = means_of(kRow, lane);
    exchange_means<kFlushes>({means.first, idle ? 0 : means.channels}, old_weight * inverse_scale,
                             weight * inverse_scale, kRow);
    output_.pin();
    if constexpr (kRow + 1 < Output::kRows) exchange<kFlushes, kRow + 1>();
  }

  // Beside a huge maximum the logarithm may be rounded far up, and too large a weight would cancel.
  static FMHA_DEVICE float lse_of(float max, float sum) {
    if (!(sum > 0)) return -kInfinity;
    const float log = FMHA_MATH(logf)(sum) * kLog2e, lse = max + log;
    return lse - max <= log + 1 ? lse : max;
  }

  FMHA_DEVICE MeanRow means_of(int row, uint32_t lane) const {
    const WorkItem work = warp_.work();
    // Reloaded, since the main loop needs none of these fields.
    const AttentionArguments& arguments = isa::reloaded(arguments_);
    const PrefillParams& params = arguments.params;
    const uint32_t tile_row = warp_.tile_row(row);
    const QueryRow query = query_row(params, work, tile_row);
    const GlobalAddress results =
        work.splits > 1
            ? partial_record<GlobalAddress>(params, arguments.schedule, work, work.split, tile_row)
            : params.out.at<GlobalAddress>(work.request.first_row + query.token, query.head);
    const int first = warp_.first_channel() + Mma::channel_of(lane, 0);
    return {results + first * 2, tile_row < work.rows ? params.out.channels - first : 0};
  }

  template <bool kFlushes>
  FMHA_DEVICE void exchange_means(MeanRow stored, float old_weight, float weight, int row) {
    constexpr int kBatch = smaller(Output::kColumns, 16);  // columns whose loads are in flight together
    const float inverse = weight > 0 ? isa::reciprocal(weight) : 0.0f;
    const MeanRow old_stored{stored.first, old_weight > 0 ? stored.channels : 0};
    Means old_means[kBatch / kAdjacent];
    FMHA_UNROLL
    for (int column = 0; column < Output::kColumns; column += kAdjacent) {
      if constexpr (Traits::kInterleavesMmas && Traits::kWarpsD > 1) output_.pin_at(column);
      if (column % kBatch == 0) {
        FMHA_UNROLL
        for (int i = 0; i < kBatch; i += kAdjacent) {
          old_means[i / kAdjacent] =
              old_stored.has(column + i) ? load<Means>(stored.of(column + i)) : Means{};
        }
      }
      Means means{};
      FMHA_UNROLL
      for (int i = 0; i < kAdjacent; ++i) {
        float sum =
            output_.get(row, column + i) + old_weight * element(old_means[column % kBatch / kAdjacent], i);
        if constexpr (kFlushes) {
          means.word[i / 2] |= (bit_cast<uint32_t>(sum * inverse) + 0x8000) >> 16 << i % 2 * 16;
          sum -= weight * element(means, i);
        }
        output_.set(row, column + i, pinned(sum));
      }
      if (kFlushes && stored.has(column)) store(stored.of(column), means);
    }
  }

  static FMHA_DEVICE float element(const Means& means, int i) {
    return to_float(means.word[i / 2] >> i % 2 * 16, DType::bf16);
  }

  const AttentionArguments& arguments_;
  const Warp<Traits>& warp_;
  Softmax<Traits>& softmax_;
  Output& output_;
  // Of the row whose number is this lane's `lane_in_row`. A kernel that takes `batch_invariant` has no other
  // register to spare, so here the row's further lanes keep what its last flush left of the sum of P.
  float flushed_lse_ = Output::parked(-kInfinity);
};

}  // namespace fmha
