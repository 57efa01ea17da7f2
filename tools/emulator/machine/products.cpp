#include "machine/products.h"

#include <vector>

#include "machine/settings.h"

namespace emulator {
namespace {

std::vector<float> tabulate(fmha::DType type) {
  std::vector<float> values(1 << 16);
  for (uint32_t bits = 0; bits < values.size(); ++bits) values[bits] = fmha::widen(bits, type);
  return values;
}

const std::vector<float> kF16 = tabulate(fmha::DType::f16);

float element(fmha::DType type, const uint32_t* pairs, int index) {
  const uint32_t bits = pairs[index / 2] >> index % 2 * 16 & 0xFFFF;
  return type == fmha::DType::f16 ? kF16[bits] : fmha::bit_cast<float>(bits << 16);
}

template <int kRows, int kColumns, int kDepth>
struct Matrices {
  float a[kRows][kDepth], b[kDepth][kColumns], product[kRows][kColumns];

  void multiply() {
    typedef float Row __attribute__((vector_size(kColumns * 4), aligned(4), may_alias));
    static_assert(sizeof(Row) == sizeof(product[0]));
    for (int row = 0; row < kRows; ++row) {
      Row sum = {};
      for (int k = 0; k < kDepth; ++k) sum += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
      *reinterpret_cast<Row*>(product[row]) = sum;
    }
    counts.multiply_adds += kRows * kColumns * kDepth;
  }
};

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
    for (int e = 0; e < 8; ++e)
      m.a[group + e / 2 % 2 * 8][pair + e % 2 + e / 4 * 8] = element(type, lanes[lane]->a, e);
    for (int e = 0; e < 4; ++e) m.b[pair + e % 2 + e / 2 * 8][group] = element(type, lanes[lane]->b, e);
  }
  m.multiply();
  for (int lane = 0; lane < 32; ++lane) {
    for (int g = 0; g < 4; ++g) lanes[lane]->d[g] += m.product[lane / 4 + g / 2 * 8][lane % 4 * 2 + g % 2];
  }
}

}  // namespace emulator
