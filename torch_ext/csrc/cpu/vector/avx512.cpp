// The kernel for AVX-512.
#include "cpu/vector/baseline.h"

#if defined(__x86_64__)
#include <immintrin.h>

FMHA_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace fmha::cpu {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
#include "cpu/vector/types.h"

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Floats max_or_second(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
Halves read_signed_bytes(const char* source) { return Halves(_mm256_cvtepi8_epi16(read<__m128i>(source))); }
Uints zero_extend(Halves bits) { return Uints(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(bits))); }
Floats from_f16(Halves bits) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(bits)); }
Halves to_f16(Floats values) {
  return Halves(_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

#include "cpu/vector/pipeline.h"

}  // namespace
}  // namespace fmha::cpu
FMHA_END_TARGET

const fmha::cpu::Kernel fmha::cpu::kAvx512Kernel{kPanelRows, run_task};
#endif
