// Loads a warp's rows of q into the MMAs' fragments. Channels past the head size become zeros.
#pragma once

#include "attention/filler.h"
#include "attention/kv_format.h"
#include "attention/warp.h"

namespace fmha {

namespace detail {

template <class Traits>
FMHA_DEVICE GlobalAddress query_address(const Warp<Traits>& warp, const WorkItem& work, int row) {
  const QueryRow query = warp.query_of(work, row);
  return warp.params.q.template at<GlobalAddress>(work.request.first_row + query.token, query.head);
}

// Eight elements. Quantized ones fill the first two words.
template <class Format>
FMHA_DEVICE Words<4> load_eight(GlobalAddress address, DType stored) {
  if (!Format::is_quantized(stored)) return load<Words<4>>(address);
  const auto bytes = load<Words<2>>(address);
  return {bytes.word[0], bytes.word[1], 0, 0};
}

}  // namespace detail

template <class Traits>
FMHA_DEVICE void load_queries(typename MmaOf<Traits>::Queries& queries, const Warp<Traits>& warp,
                              const WorkItem& work) {
  using Mma = MmaOf<Traits>;
  using Format = typename Traits::QueryFormat;
  constexpr int kRows = Mma::Scores::kRows, kAdjacent = Mma::kAdjacentQueryVecs;
  const GlobalAddress zeros = row_of_zeros();
  const RowsView& q = warp.params.q;
  const DType stored = Format::kMayBeQuantized ? q.type : Traits::kType;

  GlobalAddress rows[kRows];
  FMHA_UNROLL
  for (int row = 0; row < kRows; ++row) rows[row] = detail::query_address(warp, work, row);
  FMHA_UNROLL
  for (int index = 0; index < Mma::kQueryVecs; ++index) {
    const int group = Traits::channel_group(index / kAdjacent, Mma::kQueryVecs / kAdjacent, warp.d_split()) *
                          Mma::kLanesPerRow +
                      Mma::lane_in_row(warp.lane);
    const int channel = (group * kAdjacent + index % kAdjacent) * kVecElems;
    Words<4> vecs[kRows];
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const GlobalAddress source = rows[row] + channel * element_size(stored);
      const Words<4> elems = detail::load_eight<Format>(channel < q.channels ? source : zeros, stored);
      vecs[row] = Format::template to_operands<Traits::kType>(elems, stored);
    }
    Mma::set_queries(queries, index, vecs);
  }
}

}  // namespace fmha
