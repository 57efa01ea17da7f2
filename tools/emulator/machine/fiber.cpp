#include "machine/fiber.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

// Saves the registers that a callee must keep, changes stacks, and restores them.
#if defined(__x86_64__)
asm(R"(.text
.globl switch_fiber
.hidden switch_fiber
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
constexpr int kFrameWords = 8, kResumeWord = 6;
#elif defined(__aarch64__)
asm(R"(.text
.globl switch_fiber
.hidden switch_fiber
switch_fiber:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
constexpr int kFrameWords = 20, kResumeWord = 11;
#else
#error "the emulator runs on x86-64 and AArch64"
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;

char* stack_top(int index) {
  static std::vector<char*> tops;
  while (int(tops.size()) <= index) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    // Staggered, or the same variable of every lane would fall into one cache set.
    tops.push_back(static_cast<char*>(memory) + kStackBytes - tops.size() % 64 * 1088);
  }
  return tops[index];
}

}  // namespace

Context start_fiber(int index, void (*entry)()) {
  auto* frame = reinterpret_cast<uintptr_t*>(stack_top(index)) - kFrameWords;
  std::memset(frame, 0, kFrameWords * sizeof(uintptr_t));
  frame[kResumeWord] = reinterpret_cast<uintptr_t>(entry);
  return frame;
}

}  // namespace emulator
