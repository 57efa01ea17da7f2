// The sums of a block whose warps have the same rows and share out the keys. They lie in shared memory, lane
// by lane as a warp holds them.
#pragma once

#include "attention/softmax.h"

namespace fmha {

template <class Traits>
class BlockTotals {
  using Output = typename MmaOf<Traits>::Output;
  static constexpr int kRows = Output::kRows, kVecs = Output::kColumns / 4;  // of a row

 public:
  FMHA_DEVICE BlockTotals(const Warp<Traits>& warp, SharedAddress smem)
      : first_(smem + Traits::kTotalsOffset), warp_(warp) {
    if (warp.n_split != 0) return;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      set_state(row, {-kInfinity, 0.0f});
      FMHA_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) store(address_of(row, vec), Words<4>{});
    }
  }

  // All warps call this together, and add one after another. One that is `poisoned` makes every row NaN.
  FMHA_DEVICE void add(const Softmax<Traits>& softmax, const Output& output, bool poisoned) const {
    FMHA_NO_UNROLL
    for (int adder = 0; adder < Traits::kWarpsN; ++adder) {
      if (adder == warp_.n_split) {
        FMHA_UNROLL
        for (int row = 0; row < kRows; ++row) add_row(row, softmax, output, poisoned);
      }
      isa::barrier();
    }
  }

  // These three are as `write_results` wants them.

  FMHA_DEVICE SoftmaxState total(int row, uint32_t) const {
    return bit_cast<SoftmaxState>(load<Words<2>>(address_of_state(row)));
  }

  FMHA_DEVICE float output_scale(int) const { return 1.0f; }

  FMHA_DEVICE Output output() const {
    Output output;
    FMHA_UNROLL
    for (int i = 0; i < kRows * kVecs; ++i) {
      const int row = i / kVecs, vec = i % kVecs;
      const auto sums = load<Words<4>>(address_of(row, vec));
      FMHA_UNROLL
      for (int j = 0; j < 4; ++j) output.set(row, 4 * vec + j, bit_cast<float>(sums.word[j]));
    }
    return output;
  }

 private:
  FMHA_DEVICE void add_row(int row, const Softmax<Traits>& softmax, const Output& output,
                           bool poisoned) const {
    const SoftmaxState own = softmax.total(row, warp_.lane), before = total(row, warp_.lane);
    const float max = isa::max(before.max, own.max), safe_max = safe_row_max(max);
    const float old_factor = isa::exp2(before.max - safe_max);
    const float own_factor = poisoned ? quiet_nan() : isa::exp2(own.max - safe_max);
    set_state(row, {max, before.sum * old_factor + own.sum * own_factor});
    FMHA_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      auto sums = load<Words<4>>(address_of(row, vec));
      FMHA_UNROLL
      for (int j = 0; j < 4; ++j) {
        sums.word[j] =
            bit_cast<uint32_t>(bit_cast<float>(sums.word[j]) * old_factor +
                               output.get(row, 4 * vec + j) * (own_factor * softmax.output_scale(row)));
      }
      store(address_of(row, vec), sums);
    }
  }

  FMHA_DEVICE void set_state(int row, SoftmaxState state) const {
    store(address_of_state(row), bit_cast<Words<2>>(state));
  }

  // It follows the row's sums. The lanes' lie closer together, or they would share banks.
  FMHA_DEVICE SharedAddress address_of_state(int row) const {
    return address_of(row, kVecs) + -8 * int(warp_.lane);
  }

  FMHA_DEVICE SharedAddress address_of(int row, int vec) const {
    // Opaque, or the address would hold a register through the main loop.
    return first_ + isa::opaque(warp_.lane) * kVecBytes +
           (row * (kVecs + 1) + vec) * Traits::kWarpSize * kVecBytes;
  }

  SharedAddress first_;
  const Warp<Traits>& warp_;
};

}  // namespace fmha
