// Too few rows to fill a vector, as in decoding: the lanes hold channels, and keys during softmax.
#pragma once

#include "cpu/vector/functions.h"
#include "cpu/vector/key_tile.h"
#include "cpu/vector/product.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/shuffles.h"

class ShortPanel {
 public:
  static constexpr int kMaxRows = kLanes * 3 / 4;

  struct Scores {
    alignas(64) float by_row[kMaxRows][kSmallTileKeys];

    float& at(int row, int key) { return by_row[row][key]; }
  };

  PanelRows rows;

  void start(PanelRows own_rows, WideRow*) {
    rows = own_rows;
    for (int row = 0; row < rows.count(); ++row) {
      rows.read_query(row, q_[row]);
      std::fill_n(out_[row], round_up(rows.params->out.channels, kLanes), 0.0f);
      max_[row] = -kInfinity;
      sums_[row] = Floats{};
    }
  }

  void score(const WideRow* k, int keys, Scores& scores) const {
    const int channels = rows.params->q.channels;
    for (int key = 0; key < keys; key += kLanes) {
      for (int row = 0; row < rows.count(); ++row) {
        Floats sums[kLanes];
        FMHA_UNROLLED
        for (int i = 0; i < kLanes; ++i) sums[i] = read(q_[row]) * read(k[key + i]);
        for (int channel = kLanes; channel < channels; channel += kLanes) {
          const Floats q = read(&q_[row][channel]);
          FMHA_UNROLLED
          for (int i = 0; i < kLanes; ++i) sums[i] = multiply_add(q, read(&k[key + i][channel]), sums[i]);
        }
        write(&scores.at(row, key), sums_of_lanes(sums));
      }
    }
  }

  void cap(Scores& scores, int keys) const {
    for (int row = 0; row < rows.count(); ++row) {
      for (int key = 0; key < keys; key += kLanes) {
        write(&scores.at(row, key), soft_capped(read(&scores.at(row, key)), rows.params->soft_cap));
      }
    }
  }

  void add_alibi(Scores& scores, KeySpan keys) const {
    for (int row = 0; row < rows.count(); ++row) {
      for (int key = 0; key < keys.count; key += kLanes) {
        const Floats distance = magnitude(float(rows.position(row) - keys.first - key) - lane_numbers());
        write(&scores.at(row, key), read(&scores.at(row, key)) - rows.alibi_slope(row) * distance);
      }
    }
  }

  // Turns scores into weights relative to each row's new maximum.
  void update_softmax(Scores& scores, int keys) {
    for (int row = 0; row < rows.count(); ++row) {
      float* weights = scores.by_row[row];
      for (int key = keys; key < kSmallTileKeys; ++key) weights[key] = -kInfinity;
      Floats max = splat(max_[row]);
      for (int key = 0; key < kSmallTileKeys; key += kLanes) max = max_or_second(read(weights + key), max);
      max = max_of_lanes(max);
      const Floats origin = exponent_origins(max), decay = exp2(max_[row] - origin);
      Floats sum{};
      for (int key = 0; key < kSmallTileKeys; key += kLanes) {
        const Floats weight = exp2(read(weights + key) - origin);
        write(weights + key, weight);
        sum += weight;
      }
      sums_[row] = multiply_add(sums_[row], decay, sum);
      max_[row] = max[0];
      decay_[row] = decay[0];
    }
  }

  void accumulate(const Scores& weights, const WideRow* v, int keys) {
    int row = 0;
    if constexpr (kMaxRows >= 4) {
      for (; row + 4 <= rows.count(); row += 4) accumulate_rows<4, kRegisters / 8>(weights, v, keys, row);
    }
    for (; row + 2 <= rows.count(); row += 2) accumulate_rows<2, 4>(weights, v, keys, row);
    for (; row < rows.count(); ++row) accumulate_rows<1, 8>(weights, v, keys, row);
  }

  SoftmaxState state(int row) const {
    float sum = 0.0f;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums_[row][lane];
    return {max_[row], sum};
  }

  const WideRow* weighted_values(WideRow*) const { return out_; }

 private:
  // Takes `kVectors` of channels at a time, and leaves the rest to ever narrower blocks.
  template <int kRows, int kVectors>
  void accumulate_rows(const Scores& weights, const WideRow* v, int keys, int row, int channel = 0) {
    const int channels = round_up(rows.params->out.channels, kLanes);
    for (; channel + kVectors * kLanes <= channels; channel += kVectors * kLanes) {
      Product<kRows, kVectors> product;
      product.template compute<kSmallTileKeys, 1, kRowStride>(weights.by_row[row], &v[0][channel], keys);
      FMHA_UNROLLED
      for (int i = 0; i < kRows; ++i) {
        const Floats decay = splat(decay_[row + i]);
        FMHA_UNROLLED
        for (int j = 0; j < kVectors; ++j) {
          float* out = &out_[row + i][channel + j * kLanes];
          write(out, multiply_add(read(out), decay, product.sums[i][j]));
        }
      }
    }
    if constexpr (kVectors > 1) {
      if (channel < channels) accumulate_rows<kRows, kVectors / 2>(weights, v, keys, row, channel);
    }
  }

  float max_[kMaxRows], decay_[kMaxRows];
  Floats sums_[kMaxRows];  // lane by lane until the end
  alignas(64) WideRow q_[kMaxRows], out_[kMaxRows];
};
