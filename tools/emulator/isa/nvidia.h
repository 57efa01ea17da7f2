// Stands in for hip/isa/nvidia.h.
#pragma once

#include "isa/common.h"
#include "machine/async.h"
#include "machine/mma.h"
#include "machine/named_barriers.h"

namespace fmha::isa {

constexpr int kWarpLanes = 32;

struct TransposedMatrices {
  template <class Lanes>
  static Words<4> result(int lane, Lanes given, Site) {
    Words<4> result;
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int row = 8 * matrix + lane % 4 * 2;
      result.word[matrix] = halfword(given(row).word, lane / 4) | halfword(given(row + 1).word, lane / 4)
                                                                      << 16;
    }
    return result;
  }
};

inline Words<4> load_matrices_transposed(SharedAddress row, Site site = Site::here()) {
  return exchange<TransposedMatrices, Words<4>, Words<4>>(load<Words<4>>(row, site), site);
}

inline void copy_to_shared(SharedAddress destination, GlobalAddress source, bool wanted,
                           Site site = Site::here()) {
  emulator::start_copy(destination.offset, wanted ? source.checked_for_reading(16, site) : nullptr,
                       running.thread, site);
}

inline void wait_for_copies() { emulator::finish_copies(); }
inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copy_groups() {
  emulator::finish_copy_groups(kPending);
}

inline void sync_warp(Site site = Site::here()) { uniform(0, site); }

template <int kThreads>
void wait_at_barrier(int name, Site site = Site::here()) {
  static_assert(kThreads % kWarpLanes == 0);
  emulator::come_to_named_barrier(uniform(name, site), kThreads, true, site);
}

template <int kThreads>
void arrive_at_barrier(int name, Site site = Site::here()) {
  static_assert(kThreads % kWarpLanes == 0);
  emulator::come_to_named_barrier(uniform(name, site), kThreads, false, site);
}

template <int kLanes>
GlobalAddress broadcast_among(GlobalAddress address, int source, Site site = Site::here()) {
  return shuffle(address, running.lane() / kLanes * kLanes + source % kLanes, site);
}

template <DType kType>
void mma_16x8x16(Words<4> a, Words<2> b, float (&c)[4], Site site = Site::here()) {
  emulator::Mma operands{{kType, 16, a.word, b.word, c}};
  emulator::collective(operands, site);
}

}  // namespace fmha::isa
