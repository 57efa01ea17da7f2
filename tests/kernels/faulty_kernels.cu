// Kernels with one fault each. The test finds a fault's number, and its line, by the comment after it.
#include "harness.h"

namespace fmha {

struct FaultyKernel : HarnessKernel {
  static void run(const Arguments& arguments, uint32_t block, isa::SharedAddress shared) {
    const int thread = isa::thread_index();
    const bool first = thread == 0, other = thread == 33;
    const isa::GlobalAddress input(arguments.input), output(arguments.output);
    const isa::SharedAddress mbarrier = shared + 8192;
    const uint64_t operand = uint64_t{2} << 62;  // eight rows at the start of shared memory, over and over
    float sums[8][4] = {};

    const auto fill = [&] { store(shared + thread * 16, Words<4>{}); };
    // clang-format off
    switch (arguments.which) {
      case 0: load<int>(input + 4 * thread); break;  // memcheck: is outside input
      case 1: load<int>(input + 4); break;  // memcheck: is outside input
      case 2: load<int>(input + 2); break;  // memcheck: misaligned
      case 3: store(input, 1); break;  // memcheck: which is an input
      case 4: load<int>(isa::GlobalAddress(&thread)); break;  // memcheck: to no argument
      case 5: store(shared + kSharedBytes, 1); break;  // memcheck: outside the block's
      case 6: load<int>(shared); break;  // initcheck: nothing wrote it
      case 7: if (first) store(shared, uint16_t{1}); isa::barrier(); load<int>(shared); break;  // initcheck: nothing wrote it
      case 8: fill(); isa::barrier(); if (first) store(shared, 1); if (other) load<int>(shared); break;  // racecheck: nothing to order it
      case 9: if (first || other) store(shared, 1); break;  // racecheck: after the write
      case 10: if (first) isa::copy_to_shared(shared, input, false); isa::barrier(); load<int>(shared); isa::wait_for_copies(); break;  // racecheck: copy
      case 11: if (first) isa::copy_to_shared(shared, input, false); break;  // racecheck: still in flight
      case 12: if (first) store(output, block); break;  // racecheck: also written by block 0
      case 13: if (thread < 64) isa::barrier(); break;  // synccheck: deadlock
      case 14: if (!other) isa::shuffle(1.0f, 0); break;  // synccheck: deadlock
      case 15: isa::barrier({__FILE__, __LINE__ - other}); break;  // synccheck: divergent barrier
      case 16: isa::any(true, {__FILE__, __LINE__ - other}); break;  // synccheck: divergent collective
      case 17: isa::uniform(thread); break;  // synccheck: differs between lanes
      case 18: if (first) isa::init_mbarrier(mbarrier, kThreads + 1); isa::barrier(); isa::arrive(mbarrier); isa::wait_for_phase(mbarrier, 0); break;  // synccheck: deadlock
      case 19: fill(); isa::barrier(); isa::wgmma_fence(); isa::wgmma_shared<DType::f16, 64, false>(operand, operand, sums); break;  // racecheck: no proxy fence
      case 20: fill(); isa::fence_async_proxy(); isa::barrier(); isa::wgmma_shared<DType::f16, 64, false>(operand, operand, sums); break;  // racecheck: no wgmma.fence
      case 21: fill(); isa::fence_async_proxy(); isa::barrier(); isa::wgmma_fence(); isa::wgmma_shared<DType::f16, 64, false>(operand, operand, sums); isa::barrier(); store(shared + thread * 16, 1); isa::barrier(); break;  // racecheck: unfinished wgmma
      case 22: fill(); isa::barrier(); load<int>(shared + thread % 8 * 128); break;  // eight words of one bank
    }
    // clang-format on
  }
};

}  // namespace fmha

FMHA_EXPORT_HARNESS(fmha::FaultyKernel)
