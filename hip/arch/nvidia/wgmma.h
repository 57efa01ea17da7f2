// Hopper: a warpgroup of four warps multiplies 64 rows at once, asynchronously, straight from shared
// memory. So the two MMAs are started here and waited for by the main loop.
#pragma once

#include "arch/nvidia/mma_layout.h"
#include "arch/nvidia/wgmma_descriptor.h"

namespace fmha {

template <class Traits>
struct Wgmma : MmaLayout<Traits> {
  using Layout = MmaLayout<Traits>;
  using typename Layout::Output;
  using typename Layout::Scores;

  static constexpr int kWarpgroupM = 64;
  static_assert(Traits::kAtomRowBytes == kWgmmaRowBytes);

  // Q lies in atoms like K's.
  static FMHA_DEVICE SharedAddress rows_of_warpgroup(SharedAddress queries, int warpgroup) {
    return queries + warpgroup * kWarpgroupM * Traits::kAtomRowBytes;
  }

  struct Probabilities {
    Words<4> by_sixteen_keys[Traits::kBlockN / 16];

    FMHA_DEVICE void set(const Scores& p) {
      FMHA_UNROLL
      for (int i = 0; i < Traits::kBlockN / 16; ++i)
        by_sixteen_keys[i] = Layout::pack_probabilities(p, 0, 16 * i);
    }
  };

  static FMHA_DEVICE void start_gemm_qk(Scores& scores, SharedAddress queries, SharedAddress keys) {
    constexpr int kAtomSteps = Traits::kAtomChannels / 16;
    const uint64_t q = descriptor_of(queries), k = descriptor_of(keys);
    isa::wgmma_fence();
    isa::wgmma_shared<Traits::kType, Traits::kBlockN, false>(q, k, scores.block[0]);
    FMHA_UNROLL
    for (int step = 1; step < Traits::kHeadDim / 16; ++step) {
      const int atom = step / kAtomSteps, in_atom = step % kAtomSteps * 2 * kVecBytes;
      isa::wgmma_shared<Traits::kType, Traits::kBlockN, true>(
          advanced(q, atom * Traits::kBlockM * Traits::kAtomRowBytes + in_atom),
          advanced(k, atom * Traits::kAtomBytes + in_atom), scores.block[0]);
    }
    isa::wgmma_commit();
  }

  static FMHA_DEVICE void start_gemm_pv(Output& output, Probabilities& probabilities, SharedAddress values) {
    constexpr int kColumns = smaller(Traits::kWarpHeadDimV, 128);
    const uint64_t v = descriptor_of(values, Traits::kAtomBytes);
    pin(output);
    FMHA_UNROLL
    for (int i = 0; i < Traits::kBlockN / 4; ++i) isa::pin(probabilities.by_sixteen_keys[i / 4].word[i % 4]);
    isa::wgmma_fence();
    FMHA_UNROLL
    for (int key = 0; key < Traits::kBlockN; key += 16) {
      FMHA_UNROLL
      for (int channel = 0; channel < Traits::kWarpHeadDimV; channel += kColumns) {
        isa::wgmma_registers<Traits::kType, kColumns>(probabilities.by_sixteen_keys[key / 16],
                                                      advanced(v, Traits::offset(key, channel / kVecElems)),
                                                      output.block[0] + channel / 8);
      }
    }
    isa::wgmma_commit();
  }

  // Waits until `result` is there. The `kPending` MMAs started after its own may go on.
  template <int kPending, class Accumulators>
  static FMHA_DEVICE void wait(Accumulators& result) {
    isa::wgmma_wait<kPending>();
    pin(result);
  }

 private:
  // Opaque, or the descriptors of all steps would be masked one by one, and kept in uniform registers.
  static FMHA_DEVICE uint64_t descriptor_of(SharedAddress operand, uint32_t atom_bytes = 16) {
    const uint64_t descriptor = wgmma_descriptor(operand.offset, atom_bytes);
    return descriptor >> 32 << 32 | uint32_t(isa::opaque(int(descriptor)));
  }

  template <class Accumulators>
  static FMHA_DEVICE void pin(Accumulators& accumulators) {
    FMHA_UNROLL
    for (int i = 0; i < 2 * Accumulators::kColumns; ++i) isa::pin(accumulators.block[0][i / 4][i % 4]);
  }
};

}  // namespace fmha
