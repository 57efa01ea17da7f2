// gfx942 and gfx950. Builtins wherever they serve, since the compiler then handles hazards and waits.
#pragma once

#include "core/numeric.h"
#include "isa/target.h"

#define FMHA_ISA_AMD

namespace fmha::isa {

#if defined(__gfx950__)
constexpr Target kTarget = Target::gfx950;
#else
constexpr Target kTarget = Target::gfx942;  // the host pass too, which emits none of this
#endif

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
using F32x4 = Vector<float, 4>;
using F32x16 = Vector<float, 16>;

// Memory

template <class T>
using InGlobal = __attribute__((address_space(1))) T;
template <class T>
using InShared = __attribute__((address_space(3))) T;

// A scalar or vector of T's size; classes cannot be copied across address spaces.
template <class T>
struct Carrier {
  using type = Vector<uint32_t, sizeof(T) / 4>;
};
template <>
struct Carrier<uint16_t> {
  using type = uint16_t;
};
template <>
struct Carrier<uint8_t> {
  using type = uint8_t;
};

struct GlobalAddress {
  InGlobal<char>* pointer;

  GlobalAddress() = default;
  FMHA_DEVICE explicit GlobalAddress(const void* base) : pointer((InGlobal<char>*)base) {}
  FMHA_DEVICE GlobalAddress operator+(int64_t bytes) const {
    GlobalAddress sum = *this;
    sum.pointer += bytes;
    return sum;
  }
};

struct SharedAddress {
  InShared<char>* pointer;

  FMHA_DEVICE SharedAddress operator+(int bytes) const { return {pointer + bytes}; }
};

template <class T>
FMHA_DEVICE T load(GlobalAddress address) {
  const auto bits = *(InGlobal<typename Carrier<T>::type>*)address.pointer;
  return bit_cast<T>(bits);
}

template <class T>
FMHA_DEVICE void store(GlobalAddress address, T value) {
  *(InGlobal<typename Carrier<T>::type>*)address.pointer = bit_cast<typename Carrier<T>::type>(value);
}

template <class T>
FMHA_DEVICE T load(SharedAddress address) {
  const auto bits = *(InShared<typename Carrier<T>::type>*)address.pointer;
  return bit_cast<T>(bits);
}

template <class T>
FMHA_DEVICE void store(SharedAddress address, T value) {
  *(InShared<typename Carrier<T>::type>*)address.pointer = bit_cast<typename Carrier<T>::type>(value);
}

// A constant in the kernel's own code object.
template <class T>
FMHA_DEVICE GlobalAddress address_of_constant() {
  static constexpr T kValue{};
  return GlobalAddress(&kValue);
}

// Threads

constexpr int kWarpLanes = 64;

FMHA_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }

// `value` is the same in all lanes of the warp. Saying so moves it to a scalar register.
FMHA_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// The same, even where the compiler knows as much and would still keep it in a vector register.
template <class T>
FMHA_DEVICE T in_scalar_register(T value) {
  int bits = uniform(bit_cast<int>(value));
  asm volatile("" : "+s"(bits));
  return bit_cast<T>(bits);
}

// Returns `value`, but stops the compiler from computing what depends on it any earlier.
FMHA_DEVICE int opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

FMHA_DEVICE GlobalAddress opaque(GlobalAddress address) {
  asm volatile("" : "+v"(address.pointer));
  return address;
}

// The compiler's scheduler moves no instruction across this.
FMHA_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Without -amdgpu-mfma-vgpr-form, a kernel of over 256 registers has its MFMAs' results in AGPRs. This
// stops the compiler from copying `block` out of them any earlier. setup.py asks which compiler it has.
template <class Block>
FMHA_DEVICE void keep_in_accumulators([[maybe_unused]] Block& block) {
#if defined(FMHA_MFMA_RESULTS_IN_AGPRS) && defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+a"(block));
#endif
}

#if defined(FMHA_MFMA_RESULTS_IN_AGPRS)
constexpr bool kMfmaResultsInAgprs = true;
#else
constexpr bool kMfmaResultsInAgprs = false;
#endif

// Returns `value`, in AGPRs.
template <class T>
FMHA_DEVICE T in_accumulator(T value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+a"(value));
#endif
  return value;
}

// Returns `part` of the kernel's arguments, but makes the compiler load its fields afresh, so that
// they do not hold scalar registers in between.
template <class T>
FMHA_DEVICE const T& reloaded(const T& part) {
  auto* pointer = (__attribute__((address_space(4))) const T*)&part;
  asm volatile("" : "+s"(pointer));
  return *(const T*)pointer;
}

// No instruction: `value` is computed before this, and not put off until it is used.
template <class T>
FMHA_DEVICE void compute_by_here([[maybe_unused]] const T& value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : : "v"(value));
#endif
}

// clang has no builtin for this. In asm, LLVM would not count these wait states, and would add its own.
__attribute__((device)) void s_nop(short wait_states_less_one) __asm("llvm.amdgcn.s.nop");

template <int kWaitStates>
FMHA_DEVICE void idle() {
  s_nop(kWaitStates > 16 ? 15 : kWaitStates - 1);
  if constexpr (kWaitStates > 16) idle<kWaitStates - 16>();
}

// Of the warps on a SIMD that can issue, that with the highest priority, from 0 to 3, does.
template <int kPriority>
FMHA_DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}

// Operands of s_waitcnt. Each has zero for one counter, and for the others the value that never waits.
constexpr int kSharedAccessesDone = 0xC07F;  // lgkmcnt(0)
constexpr int kGlobalAccessesDone = 0x0F70;  // vmcnt(0)

FMHA_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  // The fence implies this wait, but LLVM drops that one at the head of a loop (llvm-project PR 220357).
  __builtin_amdgcn_s_waitcnt(kSharedAccessesDone);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

FMHA_DEVICE bool any(bool predicate) { return __builtin_amdgcn_ballot_w64(predicate) != 0; }

FMHA_DEVICE float shuffle(float value, int source_lane) {
  return bit_cast<float>(__builtin_amdgcn_ds_bpermute(source_lane * 4, bit_cast<int>(value)));
}

FMHA_DEVICE GlobalAddress shuffle(GlobalAddress address, int source_lane) {
  Words<2> halves = bit_cast<Words<2>>(uint64_t(address.pointer));
  for (uint32_t& half : halves.word) half = __builtin_amdgcn_ds_bpermute(source_lane * 4, half);
  address.pointer = (InGlobal<char>*)bit_cast<uint64_t>(halves);
  return address;
}

FMHA_DEVICE int broadcast(int value, int source_lane) {
  return __builtin_amdgcn_readlane(value, source_lane);
}

// Arithmetic

FMHA_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FMHA_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
FMHA_DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }

FMHA_DEVICE float multiply_unfused(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// Rounds to nearest even. gfx942 has no such instruction for bf16.
template <DType kType>
FMHA_DEVICE uint32_t pack(float low, float high) {
  const Vector<float, 2> pair{low, high};
  if constexpr (kType == DType::f16) {
    return bit_cast<uint32_t>(__builtin_convertvector(pair, Vector<_Float16, 2>));
  } else {
    return bit_cast<uint32_t>(__builtin_convertvector(pair, Vector<__bf16, 2>));
  }
}

FMHA_DEVICE uint32_t pack_f16_toward_zero(float low, float high) {
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

constexpr int kSelectorBits = 8;

// Byte i of the result is the byte of high:low that byte i of `selector` numbers.
FMHA_DEVICE uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

template <DType kType>
FMHA_DEVICE F32x16 mfma_32x32x8(Words<2> a, Words<2> b, F32x16 c) {
  if constexpr (kType == DType::f16) {
    using Operand = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_32x32x8f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  } else {
    using Operand = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  }
}

template <DType kType>
FMHA_DEVICE F32x4 mfma_16x16x16(Words<2> a, Words<2> b, F32x4 c) {
  if constexpr (kType == DType::f16) {
    using Operand = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  } else {
    using Operand = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  }
}

// gfx950 alone. Compilers before ROCm 7 do not know these builtins.
#if defined(__gfx950__)
#define FMHA_ISA_GFX950

template <DType kType>
FMHA_DEVICE F32x16 mfma_32x32x16(Words<4> a, Words<4> b, F32x16 c) {
  if constexpr (kType == DType::f16) {
    using Operand = Vector<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  } else {
    using Operand = Vector<__bf16, 8>;
    return __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  }
}

template <DType kType>
FMHA_DEVICE F32x4 mfma_16x16x32(Words<4> a, Words<4> b, F32x4 c) {
  if constexpr (kType == DType::f16) {
    using Operand = Vector<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  } else {
    using Operand = Vector<__bf16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0, 0, 0);
  }
}

// ds_read_b64_tr_b16. Sixteen lanes address a 4 x 16 matrix row by row, and each gets a column.
FMHA_DEVICE Words<2> load_transposed(SharedAddress address) {
  return bit_cast<Words<2>>(
      __builtin_amdgcn_ds_read_tr16_b64_v4i16((InShared<Vector<short, 4>>*)address.pointer));
}

// v_permlane32_swap: the upper 32 lanes of `first` change places with the lower 32 of `second`.
FMHA_DEVICE Words<2> swap_halves(uint32_t first, uint32_t second) {
  return bit_cast<Words<2>>(__builtin_amdgcn_permlane32_swap(first, second, false, false));
}

// Starts to copy 16 bytes from lane l's `source` to the uniform `destination` + 16 l. This is asm
// because, after the builtin, the compiler waits for the copy at the next read of any shared memory.
FMHA_DEVICE void copy_warp_to_shared(SharedAddress destination, GlobalAddress source) {
  const int base = int(uintptr_t(destination.pointer));
  // Given `base` in M0, LLVM 20 makes that the result of v_readfirstlane, which is invalid (llvm-project
  // PR 128851). M0 is reserved, so it is declared as an output and not as a clobber.
  int m0;
  asm volatile(
      "s_mov_b32 m0, %2\n\t"
      "s_nop 0\n\t"  // the wait state that a load into LDS needs after a write to M0
      "global_load_lds_dwordx4 %1, off"
      : "={m0}"(m0)
      : "v"(source.pointer), "s"(base)
      : "memory");
}

// Not asm: the compiler would take its own loads to be under way still, and its later waits for them
// would force the next copies, which it does not count.
FMHA_DEVICE void wait_for_copies() {
  __builtin_amdgcn_s_waitcnt(kGlobalAccessesDone);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");  // no instruction: it keeps reads behind the wait
}

#endif

}  // namespace fmha::isa
