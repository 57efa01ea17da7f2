// The prefill panel's GEMMs on AMX. Its q and P already lie as a right factor must: a row of words for each
// two steps of depth.
#pragma once

#include "cpu/vector/amx/values.h"
#include "cpu/vector/prefill_panel.h"

static_assert(kLanes == kTileWords && kLargeTileKeys % kGemmRows == 0 && kSmallTileKeys % kGemmDepth == 0);

class AmxPrefillPanel : public PrefillPanel<Bf16Words> {
 public:
  using Values = TransposedValues;
  using Setup = ConfiguredTiles;
  static constexpr int kKeyStep = kGemmDepth;

  FMHA_NO_INLINE void gemm_qk(BufferedRows k, int keys, Scores& scores, Prefetcher& prefetcher) const {
    for (int64_t key = 0; key < keys; key += kGemmRows)
      multiply(k.rows + key, 0, q_, words_of(rows.params->q.channels), scores.by_key + key);
    const int64_t lanes = lanes_;
    for (int64_t key = 0; key < keys; ++key) {
      if (key % 2 == 0) prefetcher.step();
      const Floats factor = splat(k.descales ? rows.q_factor * k.descales[key] : rows.q_factor);
      for (int64_t lane = 0; lane < lanes; lane += kLanes)
        write(&scores.at(lane, key), read(&scores.at(lane, key)) * factor);
    }
  }

  FMHA_NO_INLINE void gemm_pv(Scores& p, Values::View v, int keys, Prefetcher& prefetcher) {
    if (lanes_ == kLanes) return gemm_pv<1>(p, v, keys, prefetcher);
    lanes_ == 2 * kLanes ? gemm_pv<2>(p, v, keys, prefetcher) : gemm_pv<3>(p, v, keys, prefetcher);
  }

 private:
  using Lanes = float[kPanelRows];

  template <int kLeftStride>
  FMHA_ALWAYS_INLINE void multiply(const float (*left)[kLeftStride], int first_word, const Lanes* right,
                                   int words, Lanes* product) const {
    if (lanes_ > kLanes) multiply_tiles<2>(left, first_word, right, 0, words, product);
    if (lanes_ != 2 * kLanes) multiply_tiles<1>(left, first_word, right, lanes_ - kLanes, words, product);
  }

  template <int kVectors>
  FMHA_NO_INLINE void gemm_pv(Scores& p, Values::View v, int keys, Prefetcher& prefetcher) {
    Bf16Words::pack_probabilities<kVectors>(p.by_key, keys, v.descales);
    for (int64_t word = words_of(keys); word % kTileWords != 0; ++word) {
      for (int j = 0; j < kVectors; ++j) write(p.by_key[word] + j * kLanes, Floats{});
    }
    Floats decay[kVectors];
    for (int j = 0; j < kVectors; ++j) decay[j] = read(decay_ + j * kLanes);
    const int64_t channels = rows.params->out.channels;
    for (int64_t first = 0; first < channels; first += kGemmRows) {
      alignas(64) Lanes pv[kGemmRows];
      multiply(v.channels + first, v.first_word, p.by_key, words_of(keys), pv);
      for (int64_t i = 0; i < smaller<int64_t>(kGemmRows, channels - first); ++i) {
        if (i % 8 == 0) prefetcher.step();
        FMHA_UNROLLED
        for (int j = 0; j < kVectors; ++j) {
          float* out = &out_[first + i][j * kLanes];
          write(out, multiply_add(read(out), decay[j], read(pv[i] + j * kLanes)));
        }
      }
    }
  }
};
