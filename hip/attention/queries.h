// Loads a wave's rows of q.
#pragma once

#include "attention/chunks.h"
#include "attention/wave.h"

namespace fmha {

// Channels past the head size are zeros.
template <class Tile>
FMHA_DEVICE void load_queries(typename Arch<Tile>::Queries& queries, const Wave<Tile>& wave,
                              const WorkItem& work, GlobalAddress zeros) {
  using A = Arch<Tile>;
  constexpr int kRows = A::Scores::kRows;
  const RowsView& q = wave.params.q;
  const DType stored = Tile::kGeneral ? q.type : Tile::kType;

  int64_t row_offsets[kRows];
  FMHA_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const QueryRow query = query_row(wave.params, work, wave.tile_row(row));
    row_offsets[row] = (work.request.first_row + query.token) * q.row_stride + query.head * q.head_stride;
  }
  FMHA_UNROLL
  for (int index = 0; index < A::kQueryChunks; ++index) {
    const int channel = (index * A::kLanesPerRow + A::part_of(wave.lane)) * kChunkChannels;
    Words<4> chunks[kRows];
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const GlobalAddress source = GlobalAddress(q.data) + row_offsets[row] + channel * element_size(stored);
      chunks[row] = widen_chunk<Tile>(load_chunk(channel < q.channels ? source : zeros, stored), stored);
    }
    A::set_queries(queries, index, chunks);
  }
}

}  // namespace fmha
