// What sm_90a adds: warpgroup MMAs, barriers in shared memory, and moving registers between warps.
#pragma once

#include "isa/nvidia.h"

namespace fmha::isa {

// An mbarrier takes 8 bytes. A phase completes when `count` threads have arrived.
FMHA_DEVICE void init_mbarrier(SharedAddress mbarrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier.offset), "r"(count) : "memory");
}

FMHA_DEVICE void arrive(SharedAddress mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier.offset) : "memory");
}

// Counts as this thread's arrival once all its copies so far have landed. It does not wait for them.
FMHA_DEVICE void arrive_after_copies(SharedAddress mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(mbarrier.offset) : "memory");
}

// Returns once the phase with this parity has completed.
FMHA_DEVICE void wait_for_phase(SharedAddress mbarrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(mbarrier.offset),
      "r"(parity)
      : "memory");
}

// stmatrix.x4. Lanes 8 m to 8 m + 7 address the rows of 8 x 8 matrix m. Word m of lane l is that matrix's
// row l / 4 at columns 2 (l % 4) and the next.
FMHA_DEVICE void store_matrices(SharedAddress row, Words<4> matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row.offset),
               "r"(matrices.word[0]), "r"(matrices.word[1]), "r"(matrices.word[2]), "r"(matrices.word[3])
               : "memory");
}

FMHA_DEVICE uint32_t fetch_and_increment(GlobalAddress counter) {
  uint32_t before;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter.pointer))
               : "memory");
  return before;
}

// wgmma reads shared memory through another path. This shows that path the writes that the thread can see.
FMHA_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
FMHA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FMHA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Must come between other uses of a register and the MMAs that take it.
FMHA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FMHA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once at most the latest `kPending` committed groups are unfinished.
template <int kPending>
FMHA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes an MMA to be done when it is issued. These keep a register's other uses on
// their side of the fences and waits.
FMHA_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FMHA_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// clang-format off
#define FMHA_BLOCK(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define FMHA_BLOCKS(n) FMHA_BLOCK(n), FMHA_BLOCK(n + 1), FMHA_BLOCK(n + 2), FMHA_BLOCK(n + 3), \
                       FMHA_BLOCK(n + 4), FMHA_BLOCK(n + 5), FMHA_BLOCK(n + 6), FMHA_BLOCK(n + 7)
#define FMHA_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FMHA_NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                     "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FMHA_WGMMA_OF(type, operands_of_64, operands_of_128, ...)                                   \
  if constexpr (kColumns == 64) {                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                        \
                 " {" FMHA_FIRST_32 "}, " operands_of_64 ";"                                        \
                 : FMHA_BLOCKS(0) : __VA_ARGS__ : "memory");                                        \
  } else {                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                       \
                 " {" FMHA_FIRST_32 ", " FMHA_NEXT_32 "}, " operands_of_128 ";"                     \
                 : FMHA_BLOCKS(0), FMHA_BLOCKS(8) : __VA_ARGS__ : "memory");                        \
  }
#define FMHA_WGMMA(...)                                                                             \
  static_assert(kColumns == 64 || kColumns == 128);                                                 \
  if constexpr (kType == DType::f16) { FMHA_WGMMA_OF("f16", __VA_ARGS__) } else { FMHA_WGMMA_OF("bf16", __VA_ARGS__) }

// Starts D = A B^T, or D += A B^T, for 64 x kColumns x 16. A and B are described in shared memory.
template <DType kType, int kColumns, bool kAccumulate>
FMHA_DEVICE void wgmma_shared(uint64_t a, uint64_t b, float (*d)[4]) {
  FMHA_WGMMA("%32, %33, %34, 1, 1, 0, 0", "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(kAccumulate)))
}

// Starts D += A B, with A in registers as for mma.sync.
template <DType kType, int kColumns>
FMHA_DEVICE void wgmma_registers(const Words<4>& a, uint64_t b, float (*d)[4]) {
  FMHA_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "{%64, %65, %66, %67}, %68, 1, 1, 1, 1",
             "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b))
}
// clang-format on

#undef FMHA_WGMMA
#undef FMHA_WGMMA_OF
#undef FMHA_NEXT_32
#undef FMHA_FIRST_32
#undef FMHA_BLOCKS
#undef FMHA_BLOCK

}  // namespace fmha::isa
