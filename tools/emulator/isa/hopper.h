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

inline void wait_for_phase(SharedAddress mbarrier, uint32_t parity, Site site = Site::here()) {
  emulator::wait_for_phase(mbarrier.offset, parity, site);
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
