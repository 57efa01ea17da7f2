// What describes an attention kernel. Each family's config.h derives from this, and hip/configs lists the
// entries. docs/internals/extending.md has the recipe for a new one.
#pragma once

#include "arch/kernel_shape.h"
#include "attention/kv_format.h"

namespace fmha {

template <class Traits>
struct TiledMma;

// The fields that have a usual value. A family's config hides those that differ, and adds:
//
//   kFamily            its folder in hip/kernels, whose mainloop.h compiles it
//   MainLoop, Loader   class templates over the kernel's traits
//   kWarpM             the rows of q that one warp computes; a block has kBlockM
//   kBlockN, kStepN    the keys that are loaded at a time (a tile), and multiplied at a time (a step)
//   kAtomVecs          the 16-byte vectors in one row of a swizzle atom
//   kBlocksPerSm       that the registers must leave room for, on an SM or CU
//
// A main loop or loader refuses, at compile time, the values that it does not implement.
template <class TargetTraits, int kD, int kDv, class Cache = Kv16Bit>
struct Config {
  using Arch = TargetTraits;
  using CacheFormat = Cache;
  using QueryFormat = QueryFormatFor<Cache>;

  template <class Traits>
  using Mma = TiledMma<Traits>;
  static constexpr bool kUsesWgmma = false;
  static constexpr bool kInterleavesMmas = false;    // with the softmax, one instruction at a time
  static constexpr bool kSpeculatesSoftmax = false;  // see kernels/prefill/speculative_softmax.h
  // See arch/cdna/mfma_hazards.h. Only a kernel that is tuned under every AMD compiler may do without.
  static constexpr bool kWaitsForMfmas = true;
  // See attention/accumulator_flush.h. It keeps the main loop lean, but makes some kernels spill.
  static constexpr bool kLoopsOverSegments = true;

  // Smaller heads are padded with zeros.
  static constexpr int kHeadDim = kD, kHeadDimV = kDv;
  static constexpr int kMinHeadDim =
      kDv > 256 ? 257 : 0;                     // of K or V; the widest kernels would be mostly padding
  static constexpr bool kTransposedV = false;  // in shared memory, as a vectorized cache has it

  static constexpr int kStages = 2;                  // one is multiplied while the other is loaded
  static constexpr bool kStageHoldsOneStep = false;  // and not a tile
  // Warps along the rows, the keys and the channels. Those that own whole rows need no reduction between
  // them.
  static constexpr int kWarpsM = 4, kWarpsN = 1, kWarpsD = 1;
  static constexpr bool kInterleavesChannels =
      true;                                 // of Q.K, among the kWarpsD warps; else they are adjacent
  static constexpr int kProducerWarps = 0;  // further warps, which do all the loading and nothing else
  static constexpr bool kQInSmem = false;   // otherwise Q is in registers, which saves reading it every step
  // How far, in base 2, a row's maximum may rise before its output is rescaled; 0 follows it exactly. P is
  // then up to 2^8, which is well within fp16.
  static constexpr int kRescaleThreshold = 8;
  static constexpr int kOwnSmemBytes = 0, kOwnSmemOffsetQ = 0;  // if the family lays out shared memory itself
  // Whether the grid is only what the device holds at once, and its blocks claim one item after another.
  static constexpr bool kPersistent = false;
  // Whether it can be a call's first launch, and do the work of `plan_work`. See attention/planner.h.
  static constexpr bool kPlansCall = false;
  static constexpr int kMostPlannedRequests = kMostRequestsPlannedInBlock;

  // The requests that it takes, by their packed rows: tokens times the GQA group.
  static constexpr uint32_t kMinRows = 1, kMaxRows = INT32_MAX;
  static constexpr unsigned kFeatures = 0;
  static constexpr unsigned kRequiredFeatures = 0;  // those of them that it cannot do without
  // The changes to the scores that are part of every step. ScoreMod keeps the others behind a branch.
  static constexpr unsigned kInlinedFeatures = 0;
};

}  // namespace fmha

// Gives a config the name that its symbol, FMHA_KERNELS and fmha.explain show. The MMAs' operands and the
// output have `type`.
#define FMHA_DEFINE_KERNEL(name, type, ...)     \
  struct name : __VA_ARGS__ {                   \
    static constexpr const char* kName = #name; \
    static constexpr DType kType = DType::type; \
  }
