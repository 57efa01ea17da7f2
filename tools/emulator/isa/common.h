// The instructions that all targets have.
#pragma once

#include <cmath>
#include <type_traits>

#include "attention/tile_scheduler.h"
#include "core/numeric.h"
#include "isa/target.h"
#include "machine/banks.h"
#include "machine/global.h"
#include "machine/shared.h"

namespace fmha::isa {

using emulator::running;
using emulator::Site;

constexpr Target kTarget = Target::EMULATED_TARGET;

struct GlobalAddress {
  const emulator::Buffer* buffer;
  uintptr_t address;

  GlobalAddress() = default;
  explicit GlobalAddress(const void* base) : buffer(emulator::buffer_at(base)), address(uintptr_t(base)) {}
  GlobalAddress operator+(int64_t bytes) const {
    GlobalAddress sum = *this;
    sum.address += bytes;
    return sum;
  }

  const char* checked_for_reading(int bytes, Site site) const {
    emulator::check_global_read(buffer, address, bytes, site);
    return reinterpret_cast<const char*>(address);
  }
};

struct SharedAddress {
  int offset;

  SharedAddress operator+(int bytes) const { return {offset + bytes}; }
};

template <class T>
GlobalAddress address_of_constant() {
  static constexpr T kValue{};
  emulator::add_constant(&kValue, sizeof(T));
  return GlobalAddress(&kValue);
}

template <class T>
T read(const void* source) {
  const T value = fmha::load<T>(HostAddress(source));
  if constexpr (std::is_same_v<T, RequestStart>) emulator::note_request_read(value.index);
  return value;
}

template <class T>
T load(GlobalAddress address, Site site = Site::here()) {
  const char* source = address.checked_for_reading(sizeof(T), site);
  // A load whose value goes unused still faults on a GPU.
  static_cast<void>(*static_cast<const volatile char*>(source));
  return read<T>(source);
}

template <class T>
void store(GlobalAddress address, T value, Site site = Site::here()) {
  emulator::check_global_write(address.buffer, address.address, sizeof(T), site);
  fmha::store(HostAddress(reinterpret_cast<char*>(address.address)), value);
}

template <class T>
T load(SharedAddress address, Site site = Site::here()) {
  emulator::note_operand_read(address.offset, sizeof(T), running.thread);
  return read<T>(emulator::read_shared(address.offset, sizeof(T), running.thread, site));
}

template <class T>
void store(SharedAddress address, T value, Site site = Site::here()) {
  fmha::store(HostAddress(emulator::write_shared(address.offset, sizeof(T), running.thread, site)), value);
}

inline int thread_index() { return running.thread; }
inline int opaque(int value) { return value; }
inline GlobalAddress opaque(GlobalAddress address) { return address; }
template <class T>
const T& reloaded(const T& part) {
  return part;
}

inline void barrier(Site site = Site::here()) { emulator::block_barrier(site); }

// A collective in which each lane gives a `Given`, and gets `Rule::result(lane, what lane n gave)`.
template <class Rule, class Given, class Result>
Result exchange(Given given, Site site) {
  struct Operands {
    Given given;
    Result result;

    static void execute(Operands* const* lanes, Site site) {
      const auto given_by = [lanes](int lane) -> const Given& { return lanes[lane]->given; };
      for (int lane = 0; lane < running.warp_lanes; ++lane)
        lanes[lane]->result = Rule::result(lane, given_by, site);
    }
  } operands{given, Result()};
  emulator::collective(operands, site);
  return operands.result;
}

struct Uniform {
  template <class Lanes>
  static int result(int lane, Lanes given, Site site) {
    if (given(lane) != given(0))
      emulator::report("synccheck", site, "a value called uniform differs between lanes");
    return given(0);
  }
};

inline int uniform(int value, Site site = Site::here()) { return exchange<Uniform, int, int>(value, site); }

struct Any {
  template <class Lanes>
  static bool result(int, Lanes given, Site) {
    for (int lane = 0; lane < running.warp_lanes; ++lane) {
      if (given(lane)) return true;
    }
    return false;
  }
};

inline bool any(bool predicate, Site site = Site::here()) {
  return exchange<Any, bool, bool>(predicate, site);
}

template <class T>
struct Shuffle {
  T value;
  int source;

  template <class Lanes>
  static T result(int lane, Lanes given, Site) {
    return given(given(lane).source & (running.warp_lanes - 1)).value;
  }
};

inline float shuffle(float value, int source_lane, Site site = Site::here()) {
  return exchange<Shuffle<float>, Shuffle<float>, float>({value, source_lane}, site);
}

inline GlobalAddress shuffle(GlobalAddress address, int source_lane, Site site = Site::here()) {
  using Rule = Shuffle<GlobalAddress>;
  return exchange<Rule, Rule, GlobalAddress>({address, source_lane}, site);
}

inline int broadcast(int value, int source_lane, Site site = Site::here()) {
  return bit_cast<int>(shuffle(bit_cast<float>(value), source_lane, site));
}

// Like the hardware's, these two flush subnormal results to zero.
inline float exp2(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }
inline float reciprocal(float x) { return std::fabs(x) > 0x1p126f ? std::copysign(0.0f, x) : 1.0f / x; }

inline float max(float a, float b) { return a != a || b > a ? b : a; }

inline float multiply_unfused(float a, float b) {
  volatile float product = a * b;
  return product;
}

// Not inlined: unrolled into every use, it would triple the time to build.
template <DType kType>
[[gnu::noinline]] uint32_t pack(float low, float high) {
  return from_float(low, kType) | from_float(high, kType) << 16;
}

// AMD's selector has a byte for each byte of the result, and NVIDIA's a nibble.
constexpr int kSelectorBits = kTarget == Target::gfx942 || kTarget == Target::gfx950 ? 8 : 4;

inline uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto byte = [&](int i) {
    return uint32_t(bytes >> (selector >> i * kSelectorBits & 7) * 8 & 0xFF) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

inline uint32_t halfword(const uint32_t* words, int index) {
  return words[index / 2] >> index % 2 * 16 & 0xFFFF;
}

}  // namespace fmha::isa
