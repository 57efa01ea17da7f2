// Which rows of a work item a warp computes, and small helpers for its fragments.
#pragma once

#include <cstddef>

#include "attention/row_spans.h"

namespace fmha {

template <class Traits>
class Warp {
 public:
  // Whether what only the edges need is packed into fewer registers, which makes the prologue longer. On AMD,
  // the loops that interleave their MMAs do not need it, except for a vectorized cache under ROCm 7.0. On
  // NVIDIA, dequantizing beside an output of 128 registers needs it.
  static constexpr bool kSavesRegisters =
      Traits::Arch::kHasScalarRegisters
          ? !Traits::kInterleavesMmas || (Traits::Arch::kResultsInAgprs && Traits::kTakesVectorizedCache)
          : Traits::CacheFormat::kIsQuantized && !Traits::kUsesWgmma &&
                Traits::kWarpM * Traits::kWarpHeadDimV >= 4096;

  const PrefillParams& params;
  uint32_t lane, first_row;
  int n_split;  // which of the kWarpsN warps that share out these rows' keys it is
  VisibleKeys seen_by_any, seen_by_all;
  RowSpans<Traits> spans;

  FMHA_DEVICE Warp(const PrefillParams& params, const WorkItem& work)
      : params(params),
        lane(uint32_t(isa::thread_index()) % Traits::kWarpSize),
        first_row(m_split() * Traits::kWarpM),
        n_split(Traits::kWarpsN > 1 ? index() % Traits::kWarpsN : 0) {
    const int first = query_row(params, work, first_row).token;
    const int last = query_row(params, work, first_row + Traits::kWarpM - 1).token;
    seen_by_any = first_row < work.rows
                      ? visible_to_any<Traits::kChunkEdges>(params.window, work.request, first, last)
                      : VisibleKeys{};
    seen_by_all = visible_to_all<Traits::kChunkEdges>(params.window, work.request, first, last);
    if constexpr (Traits::kTakesKeySpans) {
      if (FMHA_RARELY(params.key_spans.firsts.present))
        spans.read(isa::reloaded(params), work, first_row, lane, seen_by_any, seen_by_all);
    }

    park(work, 0);
    if constexpr (kSavesRegisters) park(seen_by_all, kWorkWords);
  }

  // The work item is needed only at edges and at the end. Through the main loop it waits in a single
  // register, a word in each lane, so all lanes must ask for it together.
  FMHA_DEVICE WorkItem work() const { return parked<WorkItem>(0); }

  // Only the fields that place its rows among the keys. On NVIDIA, even an unused word costs a branch.
  FMHA_DEVICE WorkItem rows_of_work() const {
    WorkItem work{};
    work.request.kv_len = parked<uint32_t>(offsetof(WorkItem, request.kv_len) / 4);
    work.request.first_position = parked<int64_t>(offsetof(WorkItem, request.first_position) / 4);
    work.first_row = parked<uint32_t>(offsetof(WorkItem, first_row) / 4);
    work.rows = parked<uint32_t>(offsetof(WorkItem, rows) / 4);
    return work;
  }

  // `seen_by_all`, for code that runs only at edges. It may wait in that register too.
  FMHA_DEVICE VisibleKeys seen_by_all_at_edge() const {
    return kSavesRegisters ? parked<VisibleKeys>(kWorkWords) : seen_by_all;
  }

  // `row` is one of the lane's. Opaque, so that it is computed at each use and holds no register in between.
  FMHA_DEVICE uint32_t tile_row(int row) const {
    return first_row + MmaOf<Traits>::row_of(isa::opaque(lane), row);
  }
  FMHA_DEVICE QueryRow query_of(const WorkItem& work, int row) const {
    return query_row(params, work, tile_row(row));
  }

  // For a key of the block's list. All rows are then of one token, and all lanes must ask together.
  FMHA_DEVICE bool sees_listed(uint32_t key) const {
    const bool in_span = spans.exist() && spans.of_row(0).contains(key);
    return seen_by_all.contains(key) | in_span;
  }

  // Whether to load a step's ALiBi slopes and custom mask before the next tile's loads start. Where loads
  // return in order, to wait for later ones would be to wait for that whole tile. Elsewhere it would only
  // cost registers.
  FMHA_DEVICE bool prefetches_row_inputs(uint32_t first_key) const {
    constexpr bool kMay =
        Traits::Arch::kLoadsReturnInOrder && (Traits::kTakesAlibi || Traits::kTakesCustomMask);
    static_assert(!kMay || Traits::kBlockN == Traits::kStepN, "they are loaded once a tile");
    return kMay && seen_by_any.overlaps(first_key, Traits::kStepN);
  }

  // Which of the kWarpsD warps that share out these rows' channels it is, and where its output begins.
  static FMHA_DEVICE int d_split() {
    if constexpr (Traits::kUsesWgmma && Traits::kWarpsD > 1)
      return uint32_t(isa::thread_index()) / (Traits::kWarpsM * Traits::kWarpSize);  // its warpgroup
    return uint32_t(opaque_if_short_of_registers(isa::thread_index())) / Traits::kWarpSize % Traits::kWarpsD;
  }
  static FMHA_DEVICE int first_channel() { return d_split() * Traits::kWarpHeadDimV; }

  // A split-D kernel that always dequantizes has no register to hold what follows from `value` through the
  // loop, if its compiler keeps the MMAs' results in AGPRs.
  static FMHA_DEVICE int opaque_if_short_of_registers(int value) {
    constexpr bool kIsShort =
        Traits::Arch::kResultsInAgprs && Traits::kWarpsD > 1 && Traits::CacheFormat::kIsQuantized;
    return kIsShort ? isa::opaque(value) : value;
  }

 private:
  static FMHA_DEVICE uint32_t index() { return isa::uniform(isa::thread_index() / Traits::kWarpSize); }

  // Which of the kWarpsM groups of rows it has. The warps of a warpgroup must have adjacent ones.
  static FMHA_DEVICE uint32_t m_split() {
    if constexpr (Traits::kWarpsM == 1) return 0;
    if constexpr (Traits::kUsesWgmma && Traits::kWarpsD > 1) return index() % Traits::kWarpsM;
    return index() / (Traits::kWarpsN * Traits::kWarpsD);
  }

  static constexpr uint32_t kWorkWords = sizeof(WorkItem) / 4;
  static_assert(kWorkWords + sizeof(VisibleKeys) / 4 <= Traits::kWarpSize);

  template <class T>
  struct WordsOf {
    int word[sizeof(T) / 4];
  };

  template <class T>
  FMHA_DEVICE void park(const T& value, uint32_t first_lane) {
    const auto words = bit_cast<WordsOf<T>>(value);
    FMHA_UNROLL
    for (uint32_t i = 0; i < sizeof(T) / 4; ++i) parked_word_ |= words.word[i] & -int(lane == first_lane + i);
  }

  template <class T>
  FMHA_DEVICE T parked(uint32_t first_lane) const {
    const int own = isa::opaque(parked_word_);  // or the words would be spread out again before the loop
    WordsOf<T> words;
    FMHA_UNROLL
    for (uint32_t i = 0; i < sizeof(T) / 4; ++i) words.word[i] = isa::broadcast(own, first_lane + i);
    return bit_cast<T>(words);
  }

  int parked_word_ = 0;
};

// Replaces each of a lane's elements in one row of a fragment by `change(element, column)`.
template <class Fragment, class Change>
FMHA_DEVICE void update_row(Fragment& fragment, int row, Change change) {
  FMHA_UNROLL
  for (int column = 0; column < Fragment::kColumns; ++column) {
    fragment.set(row, column, change(fragment.get(row, column), column));
  }
}

// Multiplies each column of scores by its key's factor. Either lane l passes that of the step's key l %
// kStepN, or `factors` is a function of the column.
template <class Traits, class Factors>
FMHA_DEVICE void scale_by_key(typename MmaOf<Traits>::Scores& scores, Factors factors, uint32_t lane) {
  using Mma = MmaOf<Traits>;
  const int first_key = isa::opaque(Mma::key_of(lane, 0));  // or each column's would hold a register
  FMHA_UNROLL
  for (int column = 0; column < Mma::Scores::kColumns; ++column) {
    float factor;
    if constexpr (std::is_same_v<Factors, float>) {
      factor = isa::shuffle(factors, first_key + Mma::key_of(0, column));
    } else {
      factor = factors(column);
    }
    FMHA_UNROLL
    for (int row = 0; row < Mma::Scores::kRows; ++row)
      scores.set(row, column, scores.get(row, column) * factor);
  }
}

}  // namespace fmha
