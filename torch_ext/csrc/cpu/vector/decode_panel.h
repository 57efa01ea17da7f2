// Too few rows to fill a vector, as in decoding: the lanes hold channels, and keys during softmax. This is
// all but the two GEMMs, which each kind of arithmetic adds.
#pragma once

#include "cpu/vector/functions.h"
#include "cpu/vector/key_tile.h"
#include "cpu/vector/micro_kernel.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/shuffles.h"

// Its GEMMs take `kChannelStep` channels at a time.
template <int kChannelStep>
class DecodePanel {
 public:
  static constexpr int kMaxRows = smaller(kLanes, 12), kKeyStep = 2;

  struct Setup {};

  struct Scores {
    alignas(64) float by_row[kMaxRows][kSmallTileKeys];

    float& at(int64_t row, int64_t key) { return by_row[row][key]; }
  };

  PanelRows rows;

  void clear_sums() {
    for (int64_t row = 0; row < gemm_rows(); ++row) {
      std::fill_n(out_[row], out_channels(), 0.0f);
      sums_[row] = Floats{};
    }
    max_ = splat(-kInfinity);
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
        const Floats distance =
            magnitude(float(rows.alibi_position(row) - keys.first - key) - lane_numbers());
        write(&scores.at(row, key), read(&scores.at(row, key)) - rows.alibi_slope(row) * distance);
      }
    }
  }

  // To all its rows, which are at most a vector's.
  void add_biases(Scores& scores, int, const BiasRow* const* biases, int keys) const {
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (int64_t key = 0; key < keys; key += kLanes)
        write(&scores.at(row, key), with_biases(read(&scores.at(row, key)), biases[row]->from(key)));
    }
  }

  // Online softmax: turns scores into probabilities P, relative to each row's new maximum.
  FMHA_NO_INLINE void update_softmax(Scores& scores, int keys) {
    constexpr int kVectors = kSmallTileKeys / kLanes;
    const int64_t count = rows.count();
    Floats maxima = max_;
    for (int64_t row = 0; row < count; ++row) {
      float* s = scores.by_row[row];
      for (int64_t key = keys; key < kSmallTileKeys; ++key) s[key] = -kInfinity;
      Floats max = splat(max_[row]);
      for (int j = 0; j < kVectors; ++j) max = max_or_second(read(s + j * kLanes), max);
      maxima = lane_numbers() == float(row) ? max_of_lanes(max) : maxima;
    }
    const Floats row_max = safe_row_maxima(maxima);
    decay_ = exp2(max_ - row_max);
    max_ = maxima;
    for (int64_t row = 0; row < count; ++row) {
      Floats p[kVectors], sum{};
      for (int j = 0; j < kVectors; ++j) p[j] = read(&scores.at(row, j * kLanes)) - row_max[row];
      exp2_each(p);
      for (int j = 0; j < kVectors; ++j) {
        write(&scores.at(row, j * kLanes), p[j]);
        sum += p[j];
      }
      sums_[row] = multiply_add(sums_[row], splat(decay_[row]), sum);
    }
  }

 protected:
  // Rows go in blocks of 4, 2 and 1, which share the conversion of each vector.
  static constexpr int kBlockRows = smaller(kLanes / 2, 4);
  static_assert(kMaxRows % kBlockRows == 0, "a spare row must fit");

  // One block of 4 costs less than blocks of 2 and 1. Its spare row repeats the last row's q.
  int gemm_rows() const { return rows.count() + (rows.count() % kBlockRows == 3); }

  int out_channels() const { return round_up(rows.params->out.channels, kChannelStep); }
  DType cache_type() const { return rows.params->cache.k.type; }

  void descale(Scores& scores, const float* descales) const {
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (int64_t key = 0; key < kSmallTileKeys; key += kLanes)
        write(&scores.at(row, key), read(&scores.at(row, key)) * read(descales + key));
    }
  }

  // Adds a tile's P.V, for a block of rows and channels.
  template <int kRows, int kVectors>
  FMHA_ALWAYS_INLINE void add_to_output(const Floats (&pv)[kRows][kVectors], int64_t row, int64_t channel) {
    FMHA_UNROLLED
    for (int i = 0; i < kRows; ++i) {
      const Floats decay = splat(decay_[row + i]);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        float* out = &out_[row + i][channel + j * kLanes];
        write(out, multiply_add(read(out), decay, pv[i][j]));
      }
    }
  }

  SoftmaxState state_of(int row) const {
    float sum = 0.0f;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums_[row][lane];
    return {max_[row], sum};
  }

  Floats max_, decay_;     // a lane for each row
  Floats sums_[kMaxRows];  // lane by lane until the end
  alignas(64) Fp32Row q_[kMaxRows], out_[kMaxRows];
};
