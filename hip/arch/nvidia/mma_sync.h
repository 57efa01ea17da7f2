// NVIDIA: mma.sync 16x8x16, cp.async, and V transposed by ldmatrix.
#pragma once

#include "arch/nvidia/mma_layout.h"
#include "arch/query_operands.h"

namespace fmha {

template <class Traits>
struct TiledMma : MmaLayout<Traits> {
  using Layout = MmaLayout<Traits>;
  static_assert(Traits::kAtomVecs == Layout::kLanesPerRow);
  static constexpr int kQueryVecs = Traits::kAtomsK;
  using Layout::kRowBlocks, Layout::lane_in_row;
  using typename Layout::Output;
  using typename Layout::Scores;
  using Queries = QueryOperands<Traits, kQueryVecs * 2 * kRowBlocks>;

  // The threads of a block may reach this one from different loops.
  static FMHA_DEVICE void wait_at_named_barrier() { isa::wait_at_barrier<Traits::kThreads>(1); }

  // A dot product may take its channels in any order, as long as Q and K agree. So each lane feeds
  // one whole vector of both to two instructions, and neither needs ldmatrix.
  static FMHA_DEVICE void set_queries(Queries& queries, int index, const Words<4> (&rows)[Scores::kRows]) {
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      FMHA_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        const uint32_t *upper = rows[2 * block].word + 2 * half, *lower = rows[2 * block + 1].word + 2 * half;
        queries.set((2 * index + half) * kRowBlocks + block, {upper[0], lower[0], upper[1], lower[1]});
      }
    }
  }

  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress keys, uint32_t lane) {
    return gemm_qk(queries, keys, lane, [] {});
  }

  // `meanwhile()` comes among the MMAs, whose issue leaves room for other instructions.
  template <class Meanwhile>
  static FMHA_DEVICE Scores gemm_qk(const Queries& queries, SharedAddress keys, uint32_t lane,
                                    Meanwhile meanwhile) {
    lane = isa::opaque(lane);  // no register is free to keep addresses in
    const SharedAddress own = keys + Traits::offset(lane / 4, lane_in_row(lane));
    Scores scores;
    FMHA_UNROLL
    for (int index = 0; index < kQueryVecs; ++index) {
      Words<4> q[2 * kRowBlocks];
      FMHA_UNROLL
      for (int i = 0; i < 2 * kRowBlocks; ++i) q[i] = queries.get(index * 2 * kRowBlocks + i);
      FMHA_UNROLL
      for (int n = 0; n < Traits::kStepN / 8; ++n) {
        const auto k = load<Words<4>>(own + (index * Traits::kAtomBytes + n * 8 * Traits::kAtomRowBytes));
        FMHA_UNROLL
        for (int i = 0; i < 2 * kRowBlocks; ++i) {
          const int half = i / kRowBlocks;
          isa::mma_16x8x16<Traits::kType>(q[i], {k.word[2 * half], k.word[2 * half + 1]},
                                          scores.block[i % kRowBlocks][n]);
        }
      }
      if (index == 0) meanwhile();
    }
    return scores;
  }

  static FMHA_DEVICE void gemm_pv(Output& output, const Scores& p, SharedAddress values, uint32_t lane) {
    lane = isa::opaque(lane);  // as in gemm_qk
    FMHA_UNROLL
    for (int key = 0; key < Traits::kStepN; key += 16) {
      Words<4> probabilities[kRowBlocks];
      FMHA_UNROLL
      for (int block = 0; block < kRowBlocks; ++block)
        probabilities[block] = Layout::pack_probabilities(p, block, key);
      FMHA_UNROLL
      for (int vec = 0; vec < Traits::kHeadDimV / kVecElems; vec += 2) {
        const int in_atom = Traits::offset(lane % 16, vec % Traits::kAtomVecs + lane / 16);
        const Words<4> v = isa::load_matrices_transposed(
            values + in_atom + (vec / Traits::kAtomVecs * Traits::kAtomBytes + key * Traits::kAtomRowBytes));
        FMHA_UNROLL
        for (int block = 0; block < kRowBlocks; ++block) {
          isa::mma_16x8x16<Traits::kType>(probabilities[block], {v.word[0], v.word[1]},
                                          output.block[block][vec]);
          isa::mma_16x8x16<Traits::kType>(probabilities[block], {v.word[2], v.word[3]},
                                          output.block[block][vec + 1]);
        }
      }
    }
  }
};

}  // namespace fmha
