// Many rows: each lane holds one row, so softmax needs no move between lanes.
#pragma once

#include "cpu/vector/functions.h"
#include "cpu/vector/key_tile.h"
#include "cpu/vector/product.h"
#include "cpu/vector/rows.h"
#include "cpu/vector/shuffles.h"

constexpr int kPanelVectors = 3, kPanelRows = kPanelVectors * kLanes;

class TallPanel {
 public:
  struct Scores {
    alignas(64) float by_key[kLargeTileKeys + 16][kPanelRows];  // the last block of keys may overhang

    float& at(int row, int key) { return by_key[key][row]; }
  };

  PanelRows rows;

  void start(PanelRows own_rows, WideRow* scratch) {
    rows = own_rows;
    lanes_ = round_up(rows.count(), kLanes);
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      // Spare lanes repeat the last row.
      for (int i = 0; i < kLanes; ++i) rows.read_query(smaller(lane + i, rows.count() - 1), scratch[i]);
      for (int channel = 0; channel < rows.params->q.channels; channel += kLanes) {
        transpose(&scratch[0][channel], kRowStride, &q_[channel][lane], kPanelRows);
      }
      for (int channel = 0; channel < rows.params->out.channels; ++channel)
        write(&out_[channel][lane], Floats{});
      write(max_ + lane, splat(-kInfinity));
      write(sum_ + lane, Floats{});
    }
  }

  void score(const WideRow* k, int keys, Scores& scores) const {
    if (lanes_ == kLanes) return score<1>(k, keys, scores);
    lanes_ == 2 * kLanes ? score<2>(k, keys, scores) : score<3>(k, keys, scores);
  }

  void cap(Scores& scores, int keys) const {
    for (int key = 0; key < keys; ++key) {
      for (int lane = 0; lane < lanes_; lane += kLanes) {
        write(&scores.at(lane, key), soft_capped(read(&scores.at(lane, key)), rows.params->soft_cap));
      }
    }
  }

  void add_alibi(Scores& scores, KeySpan keys) const {
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      Floats slopes{}, ahead_of_first{};
      for (int i = 0; i < smaller(kLanes, rows.count() - lane); ++i) {
        slopes[i] = rows.alibi_slope(lane + i);
        ahead_of_first[i] = float(rows.position(lane + i) - keys.first);
      }
      for (int key = 0; key < keys.count; ++key) {
        write(&scores.at(lane, key),
              read(&scores.at(lane, key)) - slopes * magnitude(ahead_of_first - float(key)));
      }
    }
  }

  // Turns scores into weights relative to each row's new maximum.
  void update_softmax(Scores& scores, int keys) {
    if (lanes_ == kLanes) return update_softmax<1>(scores, keys);
    lanes_ == 2 * kLanes ? update_softmax<2>(scores, keys) : update_softmax<3>(scores, keys);
  }

  void accumulate(const Scores& weights, const WideRow* v, int keys) {
    if (lanes_ == kLanes) return accumulate<1>(weights, v, keys);
    lanes_ == 2 * kLanes ? accumulate<2>(weights, v, keys) : accumulate<3>(weights, v, keys);
  }

  SoftmaxState state(int row) const { return {max_[row], sum_[row]}; }

  const WideRow* weighted_values(WideRow* scratch) const {
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      for (int channel = 0; channel < rows.params->out.channels; channel += kLanes) {
        transpose(&out_[channel][lane], kPanelRows, &scratch[lane][channel], kRowStride);
      }
    }
    return scratch;
  }

 private:
  // As many sums as the registers hold. Head sizes are multiples of either count.
  static constexpr int scalars_for(int vectors) { return kRegisters == 32 || vectors == 1 ? 8 : 4; }

  template <int kVectors>
  void score(const WideRow* k, int keys, Scores& scores) const {
    constexpr int kKeys = scalars_for(kVectors);
    for (int key = 0; key < keys; key += kKeys) {
      Product<kKeys, kVectors> product;
      product.template compute<kRowStride, 1, kPanelRows>(k[key], q_[0], rows.params->q.channels);
      FMHA_UNROLLED
      for (int i = 0; i < kKeys; ++i) {
        FMHA_UNROLLED
        for (int j = 0; j < kVectors; ++j) write(&scores.at(j * kLanes, key + i), product.sums[i][j]);
      }
    }
  }

  template <int kVectors>
  void update_softmax(Scores& scores, int keys) {
    Floats max[kVectors], origin[kVectors], sum[kVectors] = {};
    for (int j = 0; j < kVectors; ++j) max[j] = read(max_ + j * kLanes);
    for (int key = 0; key < keys; ++key) {
      for (int j = 0; j < kVectors; ++j) max[j] = max_or_second(read(&scores.at(j * kLanes, key)), max[j]);
    }
    for (int j = 0; j < kVectors; ++j) origin[j] = exponent_origins(max[j]);
    for (int key = 0; key < keys; ++key) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        const Floats weight = exp2(read(&scores.at(j * kLanes, key)) - origin[j]);
        write(&scores.at(j * kLanes, key), weight);
        sum[j] += weight;
      }
    }
    for (int j = 0; j < kVectors; ++j) {
      const Floats decay = exp2(read(max_ + j * kLanes) - origin[j]);
      write(decay_ + j * kLanes, decay);
      write(sum_ + j * kLanes, multiply_add(read(sum_ + j * kLanes), decay, sum[j]));
      write(max_ + j * kLanes, max[j]);
    }
  }

  template <int kVectors>
  void accumulate(const Scores& weights, const WideRow* v, int keys) {
    constexpr int kChannels = scalars_for(kVectors);
    for (int channel = 0; channel < rows.params->out.channels; channel += kChannels) {
      Product<kChannels, kVectors> product;
      product.template compute<1, kRowStride, kPanelRows>(&v[0][channel], weights.by_key[0], keys);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        const Floats decay = read(decay_ + j * kLanes);
        FMHA_UNROLLED
        for (int i = 0; i < kChannels; ++i) {
          float* out = &out_[channel + i][j * kLanes];
          write(out, multiply_add(read(out), decay, product.sums[i][j]));
        }
      }
    }
  }

  int lanes_;
  alignas(64) float max_[kPanelRows], sum_[kPanelRows], decay_[kPanelRows];
  alignas(64) float q_[kMaxHeadSize][kPanelRows], out_[kMaxHeadSize][kPanelRows];
};
