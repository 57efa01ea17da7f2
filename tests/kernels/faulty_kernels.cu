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
    const auto copy = [&] { isa::copy_to_shared(shared + thread * 16, input, false); };
    const auto set_up = [&] {
      if (first) isa::init_mbarrier(mbarrier, kThreads);
      isa::barrier();
    };
    // clang-format off
    switch (arguments.which) {
      case 0: load<int>(input + 4 * thread); break;  // memcheck: is outside input
      case 1: load<int>(input + 4); break;  // memcheck: is outside input
      case 2: load<int>(input + 2); break;  // memcheck: misaligned
      case 3: store(input, 1); break;  // memcheck: which is an input
      case 4: load<int>(isa::GlobalAddress(&thread)); break;  // memcheck: to no argument
      case 5: store(shared + kSmemBytes, 1); break;  // memcheck: outside the block's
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
      case 40: set_up(); copy(); isa::arrive_after_copies(mbarrier); load<int>(shared + thread * 16); break;  // racecheck: nothing to order it
      case 41: set_up(); copy(); isa::arrive_after_copies(mbarrier); isa::barrier(); load<int>(shared); break;  // racecheck: nothing to order it
      case 42: set_up(); fill(); isa::arrive_after_copies(mbarrier); isa::wait_for_phase(mbarrier, 0); load<int>(shared); break;  // racecheck: nothing to order it
      case 43: set_up(); isa::copy_to_shared(shared + thread * 16, input, false); isa::arrive_after_copies(mbarrier); break;  // racecheck: may still be in flight
      case 44: set_up(); copy(); isa::arrive_after_copies(mbarrier); isa::fence_async_proxy(); isa::wait_for_phase(mbarrier, 0); isa::wgmma_fence(); isa::wgmma_shared<DType::f16, 64, false>(operand, operand, sums); break;  // racecheck: no proxy fence
      case 45: set_up(); isa::arrive(mbarrier); isa::barrier(); isa::arrive(mbarrier); break;  // synccheck: before any wait has seen
      case 46: if (thread < 32) isa::arrive_at_barrier<64>(1), isa::wait_at_barrier<64>(1); break;  // synccheck: twice before it opens
      case 47: if (thread < 32) isa::arrive_at_barrier<64>(1); break;  // synccheck: left half full
      case 48: if (thread < 32) isa::wait_at_barrier<64>(1); else if (thread < 64) isa::wait_at_barrier<96>(1); break;  // synccheck: another count
      case 49: isa::wait_at_barrier<kThreads>(0); break;  // synccheck: one of 1 to 15
      case 50: if (first) store(shared, 1); if (thread < 32) isa::wait_at_barrier<64>(1); else if (thread < 64) isa::arrive_at_barrier<64>(1); if (other) store(shared, 1); break;  // racecheck: after the write
      case 51: isa::fetch_and_increment(input); break;  // memcheck: which is an input
    }
    // clang-format on
  }
};

}  // namespace fmha

FMHA_EXPORT_HARNESS(fmha::FaultyKernel)
