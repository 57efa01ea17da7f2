// Compute capability 8.0 and later.
//
// The compiler may move, merge or drop a plain asm statement, so only one that is a function of its own
// lane's inputs is plain. One that lanes execute together is volatile, and one that reads, writes or
// orders memory also clobbers "memory".
#pragma once

#include "core/numeric.h"
#include "isa/target.h"

#define FMHA_ISA_NVIDIA

namespace fmha::isa {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define FMHA_ISA_SM90A
constexpr Target kTarget = Target::sm_90a;
#else
constexpr Target kTarget = Target::sm_80;
#endif

// Memory

struct GlobalAddress {
  char* pointer;

  GlobalAddress() = default;
  FMHA_DEVICE explicit GlobalAddress(const void* base) : pointer((char*)base) {}
  FMHA_DEVICE GlobalAddress operator+(int64_t bytes) const { return GlobalAddress(pointer + bytes); }
};

struct SharedAddress {
  uint32_t offset;

  FMHA_DEVICE SharedAddress operator+(int bytes) const { return {offset + bytes}; }
};

// After a selection or a shuffle the compiler no longer knows a pointer's space, and would use generic
// accesses.
template <class T>
FMHA_DEVICE T load(GlobalAddress address) {
  __builtin_assume(__isGlobal(address.pointer));
  return *reinterpret_cast<const T*>(address.pointer);
}

template <class T>
FMHA_DEVICE void store(GlobalAddress address, T value) {
  __builtin_assume(__isGlobal(address.pointer));
  *reinterpret_cast<T*>(address.pointer) = value;
}

template <class T>
FMHA_DEVICE T load(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address.offset));
}

template <class T>
FMHA_DEVICE void store(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address.offset)) = value;
}

// A constant in the kernel's own module. It lies in global memory, where cp.async can read it.
template <class T>
FMHA_DEVICE GlobalAddress address_of_constant() {
  static const __device__ T kValue{};
  return GlobalAddress(&kValue);
}

// ldmatrix.x4.trans. Lanes 8 m to 8 m + 7 address the rows of 8 x 8 matrix m. Word m of lane l is
// that matrix's column l / 4 at rows 2 (l % 4) and the next.
FMHA_DEVICE Words<4> load_matrices_transposed(SharedAddress row) {
  Words<4> result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.word[0]), "=r"(result.word[1]), "=r"(result.word[2]), "=r"(result.word[3])
               : "r"(row.offset)
               : "memory");
  return result;
}

// Starts to copy 16 bytes. If not `wanted`, it writes zeros and does not touch `source`.
FMHA_DEVICE void copy_to_shared(SharedAddress destination, GlobalAddress source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination.offset),
               "l"(__cvta_generic_to_global(source.pointer)), "r"(wanted ? 16 : 0)
               : "memory");
}

FMHA_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a group of the thread's copies since the last commit.
FMHA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once at most the latest `kPending` groups are unfinished.
template <int kPending>
FMHA_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Threads

constexpr int kWarpLanes = 32;

FMHA_DEVICE int thread_index() { return threadIdx.x; }

// `value` is the same in all lanes of the warp. Saying so lets it live in a uniform register.
FMHA_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Returns `value`, but stops the compiler from computing what depends on it any earlier.
FMHA_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

FMHA_DEVICE GlobalAddress opaque(GlobalAddress address) {
  asm volatile("" : "+l"(address.pointer));
  return address;
}

// Kernel arguments hold no registers here: instructions read them in place.
template <class T>
FMHA_DEVICE const T& reloaded(const T& part) {
  return part;
}

FMHA_DEVICE void barrier() { __syncthreads(); }
FMHA_DEVICE void sync_warp() { __syncwarp(); }
FMHA_DEVICE bool any(bool predicate) { return __any_sync(~0u, predicate); }
FMHA_DEVICE float shuffle(float value, int source_lane) { return __shfl_sync(~0u, value, source_lane); }
FMHA_DEVICE int broadcast(int value, int source_lane) { return __shfl_sync(~0u, value, source_lane); }

FMHA_DEVICE GlobalAddress shuffle(GlobalAddress address, int source_lane) {
  return GlobalAddress((const void*)__shfl_sync(~0u, (unsigned long long)address.pointer, source_lane));
}

// The address that lane `source` has, within each run of `kLanes` lanes.
template <int kLanes>
FMHA_DEVICE GlobalAddress broadcast_among(GlobalAddress address, int source) {
  return GlobalAddress((void*)__shfl_sync(~0u, uint64_t(address.pointer), source, kLanes));
}

// A named barrier opens when `kThreads` threads have come to it, in whole warps, by either of these.
template <int kThreads>
FMHA_DEVICE void wait_at_barrier(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

template <int kThreads>
FMHA_DEVICE void arrive_at_barrier(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

// Arithmetic

constexpr int kSelectorBits = 4;

// Byte i of the result is the byte of high:low that nibble i of `selector` numbers.
FMHA_DEVICE uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

FMHA_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FMHA_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FMHA_DEVICE float max(float a, float b) { return fmaxf(a, b); }
FMHA_DEVICE float multiply_unfused(float a, float b) { return __fmul_rn(a, b); }

// Rounds to nearest even.
template <DType kType>
FMHA_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#define FMHA_MMA(type)                                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
                 "r"(b.word[1]))

template <DType kType>
FMHA_DEVICE void mma_16x8x16(Words<4> a, Words<2> b, float (&c)[4]) {
  if constexpr (kType == DType::f16) {
    FMHA_MMA("f16");
  } else {
    FMHA_MMA("bf16");
  }
}

#undef FMHA_MMA

}  // namespace fmha::isa
