// Stands in for hip/isa/hopper.h.
#pragma once

#include "isa/nvidia.h"
#include "machine/mbarriers.h"
#include "machine/wgmma.h"

namespace fmha::isa {

inline void init_mbarrier(SharedAddress mbarrier, int count, Site site = Site::here()) {
  emulator::init_mbarrier(mbarrier.offset, count, site);
}

inline void arrive(SharedAddress mbarrier, Site site = Site::here()) {
  emulator::arrive(mbarrier.offset, site);
}

inline void arrive_after_copies(SharedAddress mbarrier, Site site = Site::here()) {
  emulator::arrive_after_copies(mbarrier.offset, site);
}

inline void wait_for_phase(SharedAddress mbarrier, uint32_t parity, Site site = Site::here()) {
  emulator::wait_for_phase(mbarrier.offset, parity, site);
}

struct MatrixRows {
  template <class Lanes>
  static Words<4> result(int lane, Lanes given, Site) {
    Words<4> row;
    for (int pair = 0; pair < 4; ++pair) row.word[pair] = given(lane % 8 * 4 + pair).word[lane / 8];
    return row;
  }
};

inline void store_matrices(SharedAddress row, Words<4> matrices, Site site = Site::here()) {
  store(row, exchange<MatrixRows, Words<4>, Words<4>>(matrices, site), site);
}

inline uint32_t fetch_and_increment(GlobalAddress counter, Site site = Site::here()) {
  emulator::check_global_atomic(counter.buffer, counter.address, 4, site);
  return (*reinterpret_cast<uint32_t*>(counter.address))++;
}

inline void fence_async_proxy() { emulator::fence_async_proxy(); }

// Registers are not modelled; these only have to be reached by whole warps.
template <int kRegisters>
void shrink_registers(Site site = Site::here()) {
  uniform(kRegisters, site);
}

template <int kRegisters>
void grow_registers(Site site = Site::here()) {
  uniform(kRegisters, site);
}

template <class Register>
void pin(Register&) {}

inline void wgmma_fence(Site site = Site::here()) { emulator::wgmma_fence(site); }
inline void wgmma_commit(Site site = Site::here()) { emulator::wgmma_commit(site); }

template <int kPending>
void wgmma_wait(Site site = Site::here()) {
  emulator::wgmma_wait(kPending, site);
}

template <DType kType, int kColumns, bool kAccumulate>
void wgmma_shared(uint64_t a, uint64_t b, float (*d)[4], Site site = Site::here()) {
  emulator::Wgmma operands{kType, kColumns, kAccumulate, a, b, nullptr, *d};
  emulator::collective(operands, site);
}

template <DType kType, int kColumns>
void wgmma_registers(const Words<4>& a, uint64_t b, float (*d)[4], Site site = Site::here()) {
  emulator::Wgmma operands{kType, kColumns, true, 0, b, a.word, *d};
  emulator::collective(operands, site);
}

}  // namespace fmha::isa
