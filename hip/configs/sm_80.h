// The mma.sync kernels, which every NVIDIA GPU runs. A request gets the first that covers it.
#pragma once

#include "configs/config.h"

namespace fmha {

// 64 rows x 32 keys.
template <int kD, int kDv = kD>
struct Sm80Small : Config<kD, kDv> {
  static constexpr Target kArchitecture = Target::sm_80;
  static constexpr int kLanes = 32;
  static constexpr int kWarpRows = 16;                // those of one m16n8k16
  static constexpr int kKeys = 32, kStepKeys = 32;    // one pass of the 128 threads
  static constexpr int kStripPackets = 4;             // as many as the lanes that share a row of an operand
  static constexpr int kBlocksPerSm = 2;              // 256 threads may each have all 255 registers
  static constexpr bool kQueriesInShared = kD > 192;  // Q would take 64 registers beside the output's 128
};

// 128 rows x 32 or 64 keys. At Dv = 256 its output alone would take all the registers.
template <int kD, int kDv = kD>
struct Sm80Large : Sm80Small<kD, kDv> {
  static constexpr int kWarpRows = 32;               // each operand of K and V then feeds two MMAs
  static constexpr int kKeys = kD <= 64 ? 64 : 32;   // 32 KiB for the two stages
  static constexpr bool kQueriesInShared = kD > 64;  // Q would take 64 registers beside the output's 128
  static constexpr uint32_t kMinRows = 65;           // fewer fit one small tile
};

FMHA_16_BIT_KERNELS(sm80_large_d64, Sm80Large<64>);
FMHA_16_BIT_KERNELS(sm80_large_d128, Sm80Large<128>);
FMHA_16_BIT_KERNELS(sm80_small_d64, Sm80Small<64>);
FMHA_16_BIT_KERNELS(sm80_small_d128, Sm80Small<128>);
FMHA_16_BIT_KERNELS(sm80_small_d256, Sm80Small<256>);
FMHA_16_BIT_KERNELS(sm80_general_d64, General<Sm80Small<64>>);
FMHA_16_BIT_KERNELS(sm80_general_d128, General<Sm80Small<128>>);
FMHA_16_BIT_KERNELS(sm80_general_d256, General<Sm80Small<256>>);

}  // namespace fmha
