// Writes a Hopper warp's finished rows by way of shared memory. A lane holds only four adjacent bytes of a
// row, and this way eight lanes store 128.
#pragma once

#include "attention/epilogue.h"

namespace fmha {

// `stage` has Q's layout, and starts at the block's first row. `barrier()` is a barrier of the warpgroup.
template <class Traits, class Barrier>
FMHA_DEVICE void write_results_through_smem(const Warp<Traits>& warp, const Softmax<Traits>& softmax,
                                            const typename MmaOf<Traits>::Output& output, SharedAddress stage,
                                            Barrier barrier) {
  using Mma = MmaOf<Traits>;
  static_assert(Traits::kWarpM == 16 && Traits::kAtomsV <= Traits::kAtomsK && !Traits::kTakesSlotDescales);
  constexpr int kAtomVecs = Traits::kAtomVecs, kPassRows = Traits::kWarpSize / kAtomVecs;
  const WorkItem work = warp.work();
  const uint32_t lane = isa::opaque(warp.lane);  // or the addresses would be held through the main loop
  const auto address = [&](uint32_t row, int atom, uint32_t vec) {
    return stage + Traits::offset(warp.first_row + row, vec) + atom * Traits::kBlockM * Traits::kAtomRowBytes;
  };

  FinishedRow finished[2];
  FMHA_UNROLL
  for (int row = 0; row < 2; ++row) {
    const uint32_t tile_row = warp.tile_row(row);
    const bool writes_lse = Mma::lane_in_row(lane) == 0 && tile_row < work.rows;
    finished[row] =
        finish_query<Traits::kFeatures>(warp.params, work, tile_row, softmax.total(row, lane), writes_lse);
  }

  barrier();  // no warp's wgmma still reads Q
  FMHA_UNROLL
  for (int vec = 0; vec < Traits::kHeadDimV / kVecElems; vec += 2) {
    Words<4> matrices;
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2, column = 2 * (vec + i / 2);
      const float factor = finished[row].factor;
      matrices.word[i] = Mma::pack(output.get(row, column) * factor, output.get(row, column + 1) * factor);
    }
    isa::store_matrices(address(lane % 16, vec / kAtomVecs, vec % kAtomVecs + lane / 16), matrices);
  }
  barrier();

  FMHA_UNROLL
  for (int first = 0; first < Traits::kWarpM; first += kPassRows) {
    const uint32_t row = first + lane / kAtomVecs, vec = lane % kAtomVecs;
    const GlobalAddress out =
        isa::shuffle(finished[first / 8].out, row % 8 * Mma::kLanesPerRow) + vec * kVecBytes;
    FMHA_UNROLL
    for (int atom = 0; atom < Traits::kAtomsV; ++atom) {
      const Words<4> channels = load<Words<4>>(address(row, atom, vec));
      const int channel = vec * kVecElems + atom * Traits::kAtomChannels;
      const bool in_head = channel < warp.params.out.channels;
      if (in_head && warp.first_row + row < work.rows) store(out + atom * Traits::kAtomRowBytes, channels);
    }
  }
}

}  // namespace fmha
