// The kernel for AVX2.
#include "cpu/vector/baseline.h"

#if defined(__x86_64__)
#include <immintrin.h>

FMHA_BEGIN_TARGET("avx2,fma,f16c")
namespace fmha::cpu {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#include "cpu/vector/types.h"

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
Floats max_or_second(Floats a, Floats b) { return _mm256_max_ps(a, b); }
Halves read_signed_bytes(const char* source) {
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(source))));
}
Uints zero_extend(Halves bits) { return Uints(_mm256_cvtepu16_epi32(__m128i(bits))); }
Floats from_f16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
Halves to_f16(Floats values) { return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

#include "cpu/vector/pipeline.h"

}  // namespace
}  // namespace fmha::cpu
FMHA_END_TARGET

const fmha::cpu::Kernel fmha::cpu::kAvx2Kernel{kPanelRows, run_task};
#endif
