// Where a lane stands in its block's work.
#pragma once

#include "arch/arch.h"
#include "core/schedule.h"

namespace fmha {

// The rows of a work item that one wave computes.
template <class Tile>
struct Wave {
  const PrefillParams& params;
  const WorkItem& work;
  uint32_t lane, first_row;
  VisibleKeys seen_by_any, seen_by_all;

  FMHA_DEVICE Wave(const PrefillParams& params, const WorkItem& work)
      : params(params),
        work(work),
        lane(uint32_t(isa::thread_index()) % Tile::kLanes),
        first_row(isa::uniform(isa::thread_index() / Tile::kLanes) * Tile::kWaveRows) {
    const int first = query_row(params, work, first_row).token;
    const int last = query_row(params, work, first_row + Tile::kWaveRows - 1).token;
    seen_by_any = has_rows() ? visible_to_any(params.window, work.request, first, last) : VisibleKeys{};
    seen_by_all = visible_to_all(params.window, work.request, first, last);
  }

  FMHA_DEVICE bool has_rows() const { return first_row < work.rows; }

  // Recomputed at each use: a few instructions are cheaper than registers held through the main loop.
  FMHA_DEVICE uint32_t tile_row(int row) const {
    return first_row + Arch<Tile>::row_of(isa::opaque(lane), row);
  }
  FMHA_DEVICE QueryRow query(int row) const { return query_row(params, work, tile_row(row)); }
};

// Replaces each of a lane's elements in one row of a fragment by `change(element, column)`.
template <class Fragment, class Change>
FMHA_DEVICE void update_row(Fragment& fragment, int row, Change change) {
  FMHA_UNROLL
  for (int column = 0; column < Fragment::kColumns; ++column) {
    fragment.set(row, column, change(fragment.get(row, column), column));
  }
}

}  // namespace fmha
