// `core` reaches tensors only through an `Address` type: HostAddress on the CPU, and
// isa::GlobalAddress on a GPU, where the emulator can check each access against its argument.
#pragma once

#include "core/basics.h"

namespace fmha {

struct HostAddress {
  const char* pointer;

  explicit HostAddress(const void* base) : pointer(static_cast<const char*>(base)) {}
  HostAddress operator+(int64_t bytes) const { return HostAddress(pointer + bytes); }
};

template <class T>
inline T load(HostAddress address) {
  T value;
  __builtin_memcpy(&value, address.pointer, sizeof(T));
  return value;
}

template <class T>
inline void store(HostAddress address, T value) {
  __builtin_memcpy(const_cast<char*>(address.pointer), &value, sizeof(T));
}

// For a word that another thread may be writing: the value that was checked must be the one that is used.
template <class Address>
FMHA_DEVICE uint32_t load_once(Address address) {
  return load<uint32_t>(address);
}

// A host compiler that is short of registers may repeat a plain load.
inline uint32_t load_once(HostAddress address) {
  uint32_t word = load<uint32_t>(address);
  asm("" : "+r"(word));
  return word;
}

}  // namespace fmha
