// Loads a warp's rows of q.
#pragma once

#include "attention/packets.h"
#include "attention/warp.h"

namespace fmha {

// Channels past the head size are zeros.
template <class Tile>
FMHA_DEVICE void load_queries(typename Arch<Tile>::Queries& queries, const Warp<Tile>& warp,
                              const WorkItem& work, GlobalAddress zeros) {
  using A = Arch<Tile>;
  constexpr int kRows = A::Scores::kRows;
  const RowsView& q = warp.params.q;
  const DType stored = Tile::kTakesFp8 ? q.type : Tile::kType;

  int64_t row_offsets[kRows];
  FMHA_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const QueryRow query = query_row(warp.params, work, warp.tile_row(row));
    row_offsets[row] = (work.request.first_row + query.token) * q.row_stride + query.head * q.head_stride;
  }
  FMHA_UNROLL
  for (int index = 0; index < A::kQueryPackets; ++index) {
    const int channel = (index * A::kLanesPerRow + A::part_of(warp.lane)) * kPacketChannels;
    Words<4> packets[kRows];
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const GlobalAddress source = GlobalAddress(q.data) + row_offsets[row] + channel * element_size(stored);
      packets[row] = widen_packet<Tile>(load_packet(channel < q.channels ? source : zeros, stored), stored);
    }
    A::set_queries(queries, index, packets);
  }
}

}  // namespace fmha
