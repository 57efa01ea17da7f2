#include "machine/mma.h"

#include "machine/matrices.h"

namespace emulator {
namespace {

template <int kSide, int kDepth>
void mfma(Mfma* const* lanes) {
  constexpr int kParts = 64 / kSide, kOwnDepth = kDepth / kParts;
  static Matrices<kSide, kSide, kDepth> m;
  for (int lane = 0; lane < 64; ++lane) {
    for (int e = 0; e < kOwnDepth; ++e) {
      const int k = kOwnDepth * (lane / kSide) + e;
      m.a[lane % kSide][k] = element(lanes[0]->type, lanes[lane]->a, e);
      m.b[k][lane % kSide] = element(lanes[0]->type, lanes[lane]->b, e);
    }
  }
  m.multiply();
  for (int lane = 0; lane < 64; ++lane) {
    for (int g = 0; g < kSide / kParts; ++g)
      lanes[lane]->d[g] += m.product[8 * (g / 4) + 4 * (lane / kSide) + g % 4][lane % kSide];
  }
}

}  // namespace

void Mfma::execute(Mfma* const* lanes, Site) {
  const int depth = lanes[0]->depth;
  if (lanes[0]->side == 16) return depth == 16 ? mfma<16, 16>(lanes) : mfma<16, 32>(lanes);
  depth == 8 ? mfma<32, 8>(lanes) : mfma<32, 16>(lanes);
}

void Mma::execute(Mma* const* lanes, Site) {
  static Matrices<16, 8, 16> m;
  const fmha::DType type = lanes[0]->type;
  for (int lane = 0; lane < 32; ++lane) {
    set_mma_a(m.a, lane, type, lanes[lane]->a);
    for (int e = 0; e < 4; ++e)
      m.b[e / 2 * 8 + lane % 4 * 2 + e % 2][lane / 4] = element(type, lanes[lane]->b, e);
  }
  m.multiply();
  for (int lane = 0; lane < 32; ++lane) {
    for (int g = 0; g < 4; ++g) lanes[lane]->d[g] += mma_result(m.product, lane, g);
  }
}

}  // namespace emulator
