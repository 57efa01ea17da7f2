// The two GEMMs of a warp that has 16 rows, where TiledMma would need 32. It is the decode kernel's, with the
// operands read from a tile in shared memory.
#pragma once

#include "kernels/decode/mma.h"

namespace fmha {

template <class Traits>
struct SixteenRowMma : RegisterMma<TileOperands<Traits>> {
  using Base = RegisterMma<TileOperands<Traits>>;
  using typename Base::Output;
  using typename Base::Queries;
  using typename Base::Scores;

  static FMHA_DEVICE int key_of(uint32_t lane, int column) { return Base::tile_key_of(lane, column); }

  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress k, uint32_t lane) {
    return Base::gemm_qk(queries, TileK{k, lane});
  }

  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, SharedAddress v, uint32_t lane) {
    Base::gemm_pv(output, p, TileV{v, lane});
  }

 private:
  struct TileK {
    SharedAddress tile;
    uint32_t lane;

    FMHA_DEVICE Words<4> get(int block, int index) const {
      const int vec = index * Base::kLanesPerRow;
      return load<Words<4>>(
          tile + Traits::offset(Base::lane_group(lane), vec % Traits::kAtomVecs + Base::lane_in_row(lane)) +
          (vec / Traits::kAtomVecs * Traits::kAtomBytes + block * Base::kLaneGroups * Traits::kAtomRowBytes));
    }
  };

  struct TileV {
    SharedAddress tile;
    uint32_t lane;

    FMHA_DEVICE Words<4> get(int group, int column) const {
      return Base::template read_swizzled_v<Traits>(tile, lane, group, column);
    }
  };
};

}  // namespace fmha
