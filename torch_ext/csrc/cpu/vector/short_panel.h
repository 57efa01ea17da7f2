// Too few rows to fill a vector, as in decoding: the lanes hold channels, and keys during softmax.
#pragma once

#include "cpu/vector/functions.h"
#include "cpu/vector/micro_kernel.h"
#include "cpu/vector/operands.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/shuffles.h"

class ShortPanel {
 public:
  static constexpr int kMaxRows = smaller(kLanes, 12);

  struct Scores {
    alignas(64) float by_row[kMaxRows][kSmallTileKeys];

    float& at(int64_t row, int64_t key) { return by_row[row][key]; }
  };

  using Operand = RowPointers;

  PanelRows rows;

  FMHA_NO_INLINE void start(WideRow*, LookAhead& look_ahead) {
    for (int64_t row = 0; row < gemm_rows(); ++row) {
      look_ahead.step();
      if (row < rows.count()) {
        rows.read_query(row, q_[row]);
      } else {
        std::fill_n(q_[row], kRowStride, 0.0f);
      }
    }
    clear_sums();
  }

  void clear_sums() {
    for (int64_t row = 0; row < gemm_rows(); ++row) {
      std::fill_n(out_[row], round_up(rows.params->out.channels, kLanes), 0.0f);
      max_[row] = -kInfinity;
      sums_[row] = Floats{};
    }
  }

  FMHA_NO_INLINE void score(Operand::View k, int keys, Scores& scores, LookAhead& look_ahead) const {
    run_for_type<Score>(k.type, *this, k.rows, keys, scores, look_ahead);
  }

  void cap(Scores& scores, int keys) const {
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (int64_t key = 0; key < keys; key += kLanes) {
        write(&scores.at(row, key), soft_capped(read(&scores.at(row, key)), rows.params->soft_cap));
      }
    }
  }

  void add_alibi(Scores& scores, KeySpan keys) const {
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (int64_t key = 0; key < keys.count; key += kLanes) {
        const Floats distance = magnitude(float(rows.position(row) - keys.first - key) - lane_numbers());
        write(&scores.at(row, key), read(&scores.at(row, key)) - rows.alibi_slope(row) * distance);
      }
    }
  }

  // Online softmax: turns scores into probabilities P, relative to each row's new maximum.
  FMHA_NO_INLINE void update_softmax(Scores& scores, int keys) {
    for (int64_t row = 0; row < rows.count(); ++row) {
      float* p = scores.by_row[row];
      for (int64_t key = keys; key < kSmallTileKeys; ++key) p[key] = -kInfinity;
      Floats max = splat(max_[row]);
      for (int64_t key = 0; key < kSmallTileKeys; key += kLanes) max = max_or_second(read(p + key), max);
      max = max_of_lanes(max);
      const Floats origin = exponent_origins(max), decay = exp2(max_[row] - origin);
      Floats sum{};
      for (int64_t key = 0; key < kSmallTileKeys; key += kLanes) {
        const Floats probability = exp2(read(p + key) - origin);
        write(p + key, probability);
        sum += probability;
      }
      sums_[row] = multiply_add(sums_[row], decay, sum);
      max_[row] = max[0];
      decay_[row] = decay[0];
    }
  }

  FMHA_NO_INLINE void accumulate(const Scores& p, Operand::View v, int keys, LookAhead& look_ahead) {
    run_for_type<Accumulate>(v.type, *this, p, v.rows, keys, look_ahead);
  }

  // Calls `finish(rows, row, state, P.V)` for each row.
  template <class Finish>
  void for_each_result(WideRow*, const Finish& finish) const {
    for (int row = 0; row < rows.count(); ++row) {
      float sum = 0.0f;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums_[row][lane];
      finish(rows, row, SoftmaxState{max_[row], sum}, out_[row]);
    }
  }

 private:
  // Rows go in blocks of 4, 2 and 1, which share the widening of each vector.
  static constexpr int kBlockRows = smaller(kLanes / 2, 4);
  static_assert(kMaxRows % kBlockRows == 0, "a spare row must fit");

  // One block of 4 costs less than blocks of 2 and 1. Its spare row has a q of zeros.
  int gemm_rows() const { return rows.count() + (rows.count() % kBlockRows == 3); }

  struct Score {
    template <DType kType, int kRows = kBlockRows>
    static void run(const ShortPanel& panel, const char* const* k, int keys, Scores& scores,
                    LookAhead& look_ahead, int64_t row = 0) {
      constexpr int kKeys = kLanes / kRows;
      for (; row + kRows <= panel.gemm_rows(); row += kRows) {
        for (int64_t key = 0; key < keys; key += kKeys) {
          const Floats block = panel.dot_products<kType, kRows, kKeys>(row, k + key, look_ahead);
          FMHA_UNROLLED
          for (int i = 0; i < kRows; ++i) {
            std::memcpy(&scores.at(row + i, key), reinterpret_cast<const float*>(&block) + i * kKeys,
                        kKeys * sizeof(float));
          }
        }
      }
      if constexpr (kRows > 1) run<kType, kRows / 2>(panel, k, keys, scores, look_ahead, row);
    }
  };

  // Lane `i * kKeys + j` is row i times key j.
  template <DType kType, int kRows, int kKeys>
  FMHA_ALWAYS_INLINE Floats dot_products(int64_t row, const char* const* k, LookAhead& look_ahead) const {
    Floats sums[kLanes];
    FMHA_UNROLLED
    for (int i = 0; i < kLanes; ++i) sums[i] = Floats{};
    const int64_t channels = rows.params->q.channels;
    int64_t channel = 0;
    do {
      look_ahead.keep_pace<kKeys * kLanes * element_size(kType)>(uint64_t(channel) / kLanes);
      Floats q[kRows];
      FMHA_UNROLLED
      for (int i = 0; i < kRows; ++i) q[i] = read(&q_[row + i][channel]);
      FMHA_UNROLLED
      for (int j = 0; j < kKeys; ++j) {
        const Floats key = read_as_floats<kType>(k[j] + channel * element_size(kType));
        FMHA_UNROLLED
        for (int i = 0; i < kRows; ++i) sums[i * kKeys + j] = multiply_add(q[i], key, sums[i * kKeys + j]);
      }
    } while ((channel += kLanes) < channels);
    return sums_of_lanes(sums);
  }

  struct Accumulate {
    template <DType kType, int kRows = kBlockRows>
    static void run(ShortPanel& panel, const Scores& p, const char* const* v, int keys, LookAhead& look_ahead,
                    int64_t row = 0) {
      constexpr int kVectors = smaller(kRegisters / 2 / kRows, 8);
      for (; row + kRows <= panel.gemm_rows(); row += kRows) {
        panel.accumulate_rows<kType, kRows, kVectors>(p, v, keys, look_ahead, row);
      }
      if constexpr (kRows > 1) run<kType, kRows / 2>(panel, p, v, keys, look_ahead, row);
    }
  };

  // Takes `kVectors` of channels at a time, and leaves the rest to ever narrower blocks.
  template <DType kType, int kRows, int kVectors>
  void accumulate_rows(const Scores& p, const char* const* v, int keys, LookAhead& look_ahead, int64_t row,
                       int64_t channel = 0) {
    const int channels = round_up(rows.params->out.channels, kLanes);
    for (; channel + kVectors * kLanes <= channels; channel += kVectors * kLanes) {
      MicroKernel<kRows, kVectors> gemm;
      int64_t key = 0;
      do {
        look_ahead.keep_pace<kVectors * kLanes * element_size(kType)>(key);
        gemm.template add<kSmallTileKeys, kType>(&p.by_row[row][key], v[key] + channel * element_size(kType));
      } while (++key < keys);
      FMHA_UNROLLED
      for (int i = 0; i < kRows; ++i) {
        const Floats decay = splat(decay_[row + i]);
        FMHA_UNROLLED
        for (int j = 0; j < kVectors; ++j) {
          float* out = &out_[row + i][channel + j * kLanes];
          write(out, multiply_add(read(out), decay, gemm.sums[i][j]));
        }
      }
    }
    if constexpr (kVectors > 1) {
      if (channel < channels)
        accumulate_rows<kType, kRows, kVectors / 2>(p, v, keys, look_ahead, row, channel);
    }
  }

  float max_[kMaxRows], decay_[kMaxRows];
  Floats sums_[kMaxRows];  // lane by lane until the end
  alignas(64) WideRow q_[kMaxRows], out_[kMaxRows];
};
