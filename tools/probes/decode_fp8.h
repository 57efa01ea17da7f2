// The probes of the instructions that only decode and FP8 use. decode_fp8.py numbers them alike.
#pragma once

#include "arch/bytes.h"
#include "arch/dequantize.h"
#include "arch/nvidia/wgmma_descriptor.h"

namespace fmha {

template <class Thread>
struct DecodeFp8Probes {
  enum Probe { bytes = 100, address, from_fp8, to_fp8, product_fp8, small_f16, small_bf16, copy_groups };

  static FMHA_DEVICE void run(int which, const Thread& t) {
    if (which == bytes) t.put(0, pick_bytes<6, 1, 4, 3>(t.a.word[0], t.a.word[1]));
    if (which == address) t.put(0, load<uint32_t>(isa::shuffle(t.image + t.a.word[0], t.a.word[1])));
    if (which == from_fp8) {
      t.put(0, dequantize_fp8<DType::f16, DType::e4m3fn>(t.a.word[0]));
      t.put(2, dequantize_fp8<DType::bf16, DType::e4m3fn>(t.a.word[0]));
      t.put(4, dequantize_fp8<DType::f16, DType::e4m3fnuz>(t.a.word[0]));
      t.put(6, dequantize_fp8<DType::bf16, DType::e4m3fnuz>(t.a.word[0]));
      t.put(8, dequantize_fp8<DType::f16, DType::e5m2>(t.a.word[0]));
      t.put(10, dequantize_fp8<DType::bf16, DType::e5m2>(t.a.word[0]));
    }
    run_own(which, t);
  }

#if defined(FMHA_ISA_AMD)
  static FMHA_DEVICE void run_own(int which, const Thread& t) {
    if (which == to_fp8) {
      const uint32_t low = isa::floats_to_fp8<false>(t.number(0), t.number(1), ~0u);
      t.put(0, isa::floats_to_fp8<true>(t.number(2), t.number(3), low));
    }
    if (which == small_f16) multiply_16_rows<DType::f16>(t);
    if (which == small_bf16) multiply_16_rows<DType::bf16>(t);
    if (which != product_fp8) return;
#if defined(FMHA_ISA_GFX950)
    // B comes from the image, since a thread has only eight words.
    const Words<4> own[2] = {t.a, t.b}, theirs[2] = {load<Words<4>>(t.image + t.index * 32),
                                                     load<Words<4>>(t.image + (t.index * 32 + 16))};
    const isa::F32x16 d = isa::mfma_32x32x64_fp8(bit_cast<Words<8>>(own), bit_cast<Words<8>>(theirs), {});
#else
    const isa::F32x16 d =
        isa::mfma_32x32x16_fp8({t.a.word[0], t.a.word[1]}, load<Words<2>>(t.image + t.index * 32), {});
#endif
    FMHA_UNROLL
    for (int g = 0; g < 16; ++g) t.put(g, float(d[g]));
  }

  template <DType kType>
  static FMHA_DEVICE void multiply_16_rows(const Thread& t) {
#if defined(FMHA_ISA_GFX950)
    const isa::F32x4 d = isa::mfma_16x16x32<kType>(t.a, t.b, {});
#else
    const isa::F32x4 d =
        isa::mfma_16x16x16<kType>({t.a.word[0], t.a.word[1]}, {t.b.word[0], t.b.word[1]}, {});
#endif
    FMHA_UNROLL
    for (int g = 0; g < 4; ++g) t.put(g, float(d[g]));
  }
#else
  static FMHA_DEVICE void run_own(int which, const Thread& t) {
    if (which == copy_groups) copy_in_two_groups(t);
#if defined(FMHA_ISA_FP8_MMA_SYNC) || defined(FMHA_ISA_SM90A)
    if (which == to_fp8) {
      t.put(0, isa::floats_to_fp8(t.number(0), t.number(1)) |
                   uint32_t{isa::floats_to_fp8(t.number(2), t.number(3))} << 16);
    }
    if (which == product_fp8) multiply_fp8(t);
#endif
  }

  // The lane reads its first copy while the second may still be under way, and with no barrier.
  static FMHA_DEVICE void copy_in_two_groups(const Thread& t) {
    const isa::SharedAddress own = t.shared + t.index * 32;
    for (int i = 0; i < 2; ++i) {
      isa::copy_to_shared(own + 16 * i, t.image + t.a.word[i], true);
      isa::commit_copies();
    }
    isa::wait_for_copy_groups<1>();
    t.put(0, load<Words<4>>(own));
    isa::wait_for_copy_groups<0>();
    t.put(4, load<Words<4>>(own + 16));
  }

#if defined(FMHA_ISA_FP8_MMA_SYNC)
  static FMHA_DEVICE void multiply_fp8(const Thread& t) {
    float d[4] = {};
    isa::mma_16x8x32_fp8(t.a, load<Words<2>>(t.image + t.index * 32), d);
    FMHA_UNROLL
    for (int g = 0; g < 4; ++g) t.put(g, d[g]);
  }
#elif defined(FMHA_ISA_SM90A)
  // B is bytes 96 to 127 of the image's first 64 rows.
  static FMHA_DEVICE void multiply_fp8(const Thread& t) {
    isa::fence_async_proxy();
    isa::barrier();
    float d[8][4] = {};
    FMHA_UNROLL
    for (int g = 0; g < 32; ++g) isa::pin(d[g / 4][g % 4]);
    isa::wgmma_fence();
    isa::wgmma_fp8(t.a, advanced(wgmma_descriptor(t.shared.offset), 96), d);
    isa::wgmma_commit();
    isa::wgmma_wait<0>();
    FMHA_UNROLL
    for (int g = 0; g < 32; ++g) {
      isa::pin(d[g / 4][g % 4]);
      t.put(g, d[g / 4][g % 4]);
    }
  }
#endif
#endif
};

}  // namespace fmha
