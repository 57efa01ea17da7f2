// One probe for each instruction whose lane map the kernels rely on. A thread gets eight words and
// returns up to 64; the input also holds what shared memory starts as. __init__.py numbers them alike.
#include "arch/nvidia/wgmma_descriptor.h"
#include "decode_fp8.h"
#include "harness.h"

namespace fmha {

struct ProbeKernel : HarnessKernel {
  enum Probe {
    exchange,
    arithmetic,
    product_f16,
    product_bf16,
    transposed_read,
    copy,
    permute,
    swap,
    scores_64,
    scores_128,
    values_64,
    values_128,
    gather,
    named_barriers,
    counter,
    matrix_store
  };
  static constexpr int kImageBytes = 24 << 10, kOutputWords = 64;

  struct Thread {
    int index;
    Words<4> a, b;
    isa::GlobalAddress image, output;
    isa::SharedAddress shared;

    template <class T>
    FMHA_DEVICE void put(int word, T value) const {
      store(output + word * 4, value);
    }
    FMHA_DEVICE float number(int word) const { return bit_cast<float>(a.word[word]); }
  };

  static FMHA_DEVICE void run(const Arguments& arguments, uint32_t, isa::SharedAddress shared) {
    const int index = isa::thread_index();
    const isa::GlobalAddress image(arguments.input), own = image + (kImageBytes + index * 32);
    for (int offset = index * 16; offset < kImageBytes; offset += kThreads * 16) {
      store(shared + offset, load<Words<4>>(image + offset));
    }
    isa::barrier();
    const Thread t{index,
                   load<Words<4>>(own),
                   load<Words<4>>(own + 16),
                   image,
                   isa::GlobalAddress(arguments.output) + index * kOutputWords * 4,
                   shared};
    if (arguments.which == exchange) {
      t.put(0, isa::shuffle(t.number(0), t.a.word[1]));
      t.put(1, isa::broadcast(t.a.word[0], 7));
      t.put(2, int(isa::any(index == 70)));
    } else if (arguments.which == arithmetic) {
      t.put(0, isa::exp2(t.number(0)));
      t.put(1, isa::reciprocal(t.number(0)));
      t.put(2, isa::max(t.number(0), quiet_nan()));
      t.put(3, isa::pack<DType::f16>(t.number(0), t.number(1)));
      if constexpr (isa::kTarget != Target::gfx942)
        t.put(4, isa::pack<DType::bf16>(t.number(0), t.number(1)));
    } else if (arguments.which == product_f16) {
      multiply<DType::f16>(t);
    } else if (arguments.which == product_bf16) {
      multiply<DType::bf16>(t);
    } else {
      run_own(arguments.which, t);
      DecodeFp8Probes<Thread>::run(arguments.which, t);
    }
  }

#if defined(FMHA_ISA_AMD)
  template <DType kType>
  static FMHA_DEVICE void multiply(const Thread& t) {
#if defined(FMHA_ISA_GFX950)
    const isa::F32x16 d = isa::mfma_32x32x16<kType>(t.a, t.b, {});
#else
    const isa::F32x16 d =
        isa::mfma_32x32x8<kType>({t.a.word[0], t.a.word[1]}, {t.b.word[0], t.b.word[1]}, {});
#endif
    FMHA_UNROLL
    for (int g = 0; g < 16; ++g) t.put(g, float(d[g]));
  }

  static FMHA_DEVICE void run_own(int which, const Thread& t) {
    if (which == permute) t.put(0, isa::permute_bytes(t.a.word[1], t.a.word[0], t.a.word[2]));
#if defined(FMHA_ISA_GFX950)
    if (which == swap) t.put(0, isa::swap_halves(t.a.word[0], t.a.word[1]));
    if (which == transposed_read) t.put(0, isa::load_transposed(t.shared + t.a.word[0]));
    if (which == copy) {
      isa::copy_warp_to_shared(t.shared + isa::uniform(t.index / 64) * 1024, t.image + t.a.word[0]);
      read_copy(t);
    }
#endif
  }
#else
  template <DType kType>
  static FMHA_DEVICE void multiply(const Thread& t) {
    float d[4] = {};
    isa::mma_16x8x16<kType>(t.a, {t.b.word[0], t.b.word[1]}, d);
    FMHA_UNROLL
    for (int g = 0; g < 4; ++g) t.put(g, d[g]);
  }

  static FMHA_DEVICE void add_in_turn(const Thread& t) {
    const int warp = t.index / 32;
    uint32_t sum = t.a.word[0];
    if (warp > 0) {
      isa::wait_at_barrier<64>(warp);
      sum += load<uint32_t>(t.shared + (t.index - 32) * 16);
    }
    store(t.shared + t.index * 16, sum);
    if (warp < 3) isa::arrive_at_barrier<64>(warp + 1);
    t.put(0, sum);
  }

  static FMHA_DEVICE void run_own(int which, const Thread& t) {
    if (which == named_barriers) add_in_turn(t);
    if (which == transposed_read) t.put(0, isa::load_matrices_transposed(t.shared + t.a.word[0]));
    if (which == copy) {
      isa::copy_to_shared(t.shared + t.index * 16, t.image + t.a.word[0], t.a.word[1]);
      read_copy(t);
    }
#if defined(FMHA_ISA_SM90A)
    if (which == scores_64) multiply_in_group<64, false>(t);
    if (which == scores_128) multiply_in_group<128, false>(t);
    if (which == values_64) multiply_in_group<64, true>(t);
    if (which == values_128) multiply_in_group<128, true>(t);
    if (which == matrix_store) {
      isa::store_matrices(t.shared + t.index * 16, t.a);
      read_copy(t);
    }
    if (which == gather) gather_through_mbarrier(t);
    if (which == counter) t.put(0, isa::fetch_and_increment(t.output + (4 - t.index * kOutputWords * 4)));
#endif
  }
#endif

#if defined(FMHA_ISA_NVIDIA) || defined(FMHA_ISA_GFX950)
  static FMHA_DEVICE void read_copy(const Thread& t) {
    isa::wait_for_copies();
    isa::barrier();
    t.put(0, load<Words<4>>(t.shared + t.index * 16));
  }
#endif

#if defined(FMHA_ISA_SM90A)
  static FMHA_DEVICE void gather_through_mbarrier(const Thread& t) {
    const isa::SharedAddress mbarrier = t.shared + kImageBytes;
    if (t.index == 0) isa::init_mbarrier(mbarrier, kThreads);
    isa::barrier();
    isa::wait_for_phase(mbarrier, 1);  // the phase before the first counts as complete
    isa::barrier();
    const isa::GlobalAddress source = isa::broadcast_among<8>(t.image + t.a.word[0], t.a.word[1]);
    isa::copy_to_shared(t.shared + t.index * 16, source, true);
    isa::arrive_after_copies(mbarrier);
    isa::wait_for_phase(mbarrier, 0);
    t.put(0, load<Words<4>>(t.shared + (kThreads - 1 - t.index) * 16));
    isa::wait_for_copies();
  }

  // Scores: channels 16 to 31 of a Q panel at byte 0 and a K panel at 8192. Values: keys 16 to 31 of
  // V panels that hold 32 keys each.
  template <int kColumns, bool kValues>
  static FMHA_DEVICE void multiply_in_group(const Thread& t) {
    const isa::SharedAddress mbarrier = t.shared + kImageBytes;
    if (t.index == 0) isa::init_mbarrier(mbarrier, kThreads);
    isa::barrier();
    isa::fence_async_proxy();
    isa::arrive(mbarrier);
    isa::wait_for_phase(mbarrier, 0);

    float d[kColumns / 8][4] = {};
    const uint64_t start = wgmma_descriptor(t.shared.offset, kValues ? 4096 : 16);
    FMHA_UNROLL
    for (int g = 0; g < kColumns / 2; ++g) isa::pin(d[g / 4][g % 4]);
    isa::wgmma_fence();
    if constexpr (kValues) {
      isa::wgmma_registers<DType::f16, kColumns>(t.a, advanced(start, 2048), d);
    } else {
      isa::wgmma_shared<DType::f16, kColumns, false>(advanced(start, 32), advanced(start, 8192 + 32), d);
    }
    isa::wgmma_commit();
    isa::wgmma_wait<0>();
    FMHA_UNROLL
    for (int g = 0; g < kColumns / 2; ++g) {
      isa::pin(d[g / 4][g % 4]);
      t.put(g, d[g / 4][g % 4]);
    }
  }
#endif
};

}  // namespace fmha

FMHA_EXPORT_HARNESS(fmha::ProbeKernel)
