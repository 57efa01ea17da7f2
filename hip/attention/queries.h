// Loads a warp's rows of q into the MMAs' fragments. Channels past the head size become zeros.
#pragma once

#include "attention/kv_format.h"
#include "attention/warp.h"

namespace fmha {

namespace detail {

template <class Traits>
FMHA_DEVICE GlobalAddress query_address(const Warp<Traits>& warp, const WorkItem& work, int row) {
  const QueryRow query = warp.query_of(work, row);
  return warp.params.q.template at<GlobalAddress>(work.request.first_row + query.token, query.head);
}

template <class Traits>
FMHA_DEVICE void load_fp8_queries(typename MmaOf<Traits>::Queries& queries, const Warp<Traits>& warp,
                                  const WorkItem& work, GlobalAddress zeros) {
  using Mma = MmaOf<Traits>;
  FMHA_UNROLL
  for (int index = 0; index < 4; ++index) {
    Words<4> words;
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int word = index % 2 * 4 + i,
                channel = Mma::query_channel_of(warp.lane, index / 2, word / Mma::kRows * 4);
      const GlobalAddress source = query_address(warp, work, word % Mma::kRows) + channel;
      words.word[i] = load<uint32_t>(channel < warp.params.q.channels ? source : zeros);
    }
    queries.set(index, words);
  }
}

// Eight elements. Quantized ones fill the first two words.
template <class Format>
FMHA_DEVICE Words<4> load_eight(GlobalAddress address, DType stored) {
  if (!Format::is_quantized(stored)) return load<Words<4>>(address);
  const auto bytes = load<Words<2>>(address);
  return {bytes.word[0], bytes.word[1], 0, 0};
}

template <class Traits>
FMHA_DEVICE void load_16_bit_queries(typename MmaOf<Traits>::Queries& queries, const Warp<Traits>& warp,
                                     const WorkItem& work, GlobalAddress zeros) {
  using Mma = MmaOf<Traits>;
  using Format = typename Traits::QueryFormat;
  constexpr int kRows = Mma::Scores::kRows, kAdjacent = Mma::kAdjacentQueryVecs;
  const RowsView& q = warp.params.q;
  const DType stored = Format::kMayBeQuantized ? q.type : Traits::kType;

  GlobalAddress rows[kRows];
  FMHA_UNROLL
  for (int row = 0; row < kRows; ++row) rows[row] = query_address(warp, work, row);
  FMHA_UNROLL
  for (int index = 0; index < Mma::kQueryVecs; ++index) {
    const int group = (index / kAdjacent * Traits::kWarpsD + warp.d_split()) * Mma::kLanesPerRow +
                      Mma::lane_in_row(warp.lane);
    const int channel = (group * kAdjacent + index % kAdjacent) * kVecElems;
    Words<4> vecs[kRows];
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const GlobalAddress source = rows[row] + channel * element_size(stored);
      const Words<4> elems = load_eight<Format>(channel < q.channels ? source : zeros, stored);
      vecs[row] = Format::template to_operands<Traits::kType>(elems, stored);
    }
    Mma::set_queries(queries, index, vecs);
  }
}

}  // namespace detail

template <class Traits>
FMHA_DEVICE void load_queries(typename MmaOf<Traits>::Queries& queries, const Warp<Traits>& warp,
                              const WorkItem& work, GlobalAddress zeros) {
  if constexpr (is_fp8(Traits::kType)) {
    detail::load_fp8_queries(queries, warp, work, zeros);
  } else {
    detail::load_16_bit_queries(queries, warp, work, zeros);
  }
}

}  // namespace fmha
