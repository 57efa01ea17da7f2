// Stands in for hip/isa/hopper.h.
#pragma once

#include "isa/nvidia.h"
#include "machine/signals.h"
#include "machine/wgmma.h"

namespace fmha::isa {

inline void init_signal(SharedAddress signal, int count, Site site = Site::here()) {
  emulator::init_signal(signal.offset, count, site);
}

inline void arrive(SharedAddress signal, Site site = Site::here()) { emulator::arrive(signal.offset, site); }

inline void wait_for_phase(SharedAddress signal, uint32_t parity, Site site = Site::here()) {
  emulator::wait_for_phase(signal.offset, parity, site);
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

inline void fence_product_registers(Site site = Site::here()) { emulator::fence_product_registers(site); }
inline void commit_products(Site site = Site::here()) { emulator::commit_products(site); }

template <int kPending>
void wait_for_products(Site site = Site::here()) {
  emulator::wait_for_products(kPending, site);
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
