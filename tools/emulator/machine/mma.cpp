#include "machine/mma.h"

#include "machine/matrices.h"

namespace emulator {
namespace {

template <int kDepth>
void mfma(Mfma* const* lanes) {
  static Matrices<32, 32, kDepth> m;
  for (int lane = 0; lane < 64; ++lane) {
    for (int e = 0; e < kDepth / 2; ++e) {
      const int k = kDepth / 2 * (lane / 32) + e;
      m.a[lane % 32][k] = element(lanes[0]->type, lanes[lane]->a, e);
      m.b[k][lane % 32] = element(lanes[0]->type, lanes[lane]->b, e);
    }
  }
  m.multiply();
  for (int lane = 0; lane < 64; ++lane) {
    for (int g = 0; g < 16; ++g)
      lanes[lane]->d[g] += m.product[8 * (g / 4) + 4 * (lane / 32) + g % 4][lane % 32];
  }
}

}  // namespace

void Mfma::execute(Mfma* const* lanes, Site) { lanes[0]->depth == 8 ? mfma<8>(lanes) : mfma<16>(lanes); }

void Mma::execute(Mma* const* lanes, Site) {
  static Matrices<16, 8, 16> m;
  const fmha::DType type = lanes[0]->type;
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    set_mma_a(m.a, lane, type, lanes[lane]->a);
    for (int e = 0; e < 4; ++e) m.b[pair + e % 2 + e / 2 * 8][group] = element(type, lanes[lane]->b, e);
  }
  m.multiply();
  for (int lane = 0; lane < 32; ++lane) {
    for (int g = 0; g < 4; ++g) lanes[lane]->d[g] += mma_result(m.product, lane, g);
  }
}

}  // namespace emulator
