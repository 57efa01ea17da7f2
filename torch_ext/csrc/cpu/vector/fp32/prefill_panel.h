// The prefill panel's GEMMs in fp32, where they differ from those for any words.
#pragma once

#include "cpu/vector/fp32/operands.h"
#include "cpu/vector/prefill_panel.h"

// With one vector of rows, each FMA would need a load of its own, and most lanes may be spare. So the rows
// are broadcast instead, and the lanes hold keys in Q.K and channels in P.V. Every sum keeps its order, and
// so its bits, which is what lets `batch_invariant` decode this way.
class Fp32PrefillPanel : public PrefillPanel<Fp32Words> {
 public:
  FMHA_NO_INLINE void gemm_qk(BufferedRows k, int keys, Scores& scores, Prefetcher& prefetcher) const {
    if (rows.params->q.type == DType::f32) {
      if (lanes_ == kLanes) return gemm_qk_compensated<1>(k, keys, scores, prefetcher);
      return lanes_ == 2 * kLanes ? gemm_qk_compensated<2>(k, keys, scores, prefetcher)
                                  : gemm_qk_compensated<3>(k, keys, scores, prefetcher);
    }
    if (lanes_ > kLanes) return PrefillPanel::gemm_qk(k, keys, scores, prefetcher);
    rows.count() <= kFewRows ? gemm_qk_by_keys<kFewRows>(k, keys, scores, prefetcher)
                             : gemm_qk_by_keys<larger(kLanes / 2, kFewRows)>(k, keys, scores, prefetcher);
  }

  FMHA_NO_INLINE void gemm_pv(Scores& p, BufferedRows v, int keys, Prefetcher& prefetcher) {
    if (lanes_ > kLanes) return PrefillPanel::gemm_pv(p, v, keys, prefetcher);
    constexpr int kVectors = kRegisters / 8, kChannels = kVectors * kLanes;
    alignas(64) float pv[kLanes][kChannels] = {};
    const int64_t channels = rows.params->out.channels;
    for (int64_t first = 0; first < channels; first += kChannels) {
      for (int64_t row = 0; row < rows.count(); row += kFewRows) {
        MicroKernel<Fp32Words, kFewRows, kVectors> gemm;
        multiply<1, kPanelRows, kRowStride>(gemm, &p.at(row, 0), &v.rows[0][first], keys, prefetcher);
        gemm.template write_to<kChannels>(pv[row]);
      }
      for (int64_t channel = first; channel < smaller(first + kChannels, channels); channel += kLanes) {
        Floats by_channel[kLanes][1];
        transpose<kChannels, kLanes>(&pv[0][channel - first], reinterpret_cast<float*>(by_channel));
        add_to_output(by_channel, channel);
      }
    }
  }

 private:
  static constexpr int kFewRows = 4;

  template <int kRows>
  FMHA_NO_INLINE void gemm_qk_by_keys(BufferedRows k, int keys, Scores& scores,
                                      Prefetcher& prefetcher) const {
    constexpr int kVectors = 2, kKeys = kVectors * kLanes, kChannelsAtOnce = 64;
    const int64_t channels = rows.params->q.channels;
    alignas(64) float by_row[kLanes][kKeys] = {}, by_channel[kChannelsAtOnce][kKeys];
    for (int64_t first_key = 0; first_key < keys; first_key += kKeys) {
      for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
        const int depth = int(smaller<int64_t>(kChannelsAtOnce, channels - first));
        for (int64_t key = 0; key < kKeys; key += kLanes) {
          for (int64_t channel = 0; channel < depth; channel += kLanes) {
            prefetcher.step();
            transpose<kRowStride, kKeys>(&k.rows[first_key + key][first + channel],
                                         &by_channel[channel][key]);
          }
        }
        for (int64_t row = 0; row < rows.count(); row += kRows) {
          MicroKernel<Fp32Words, kRows, kVectors> gemm;
          if (first > 0) gemm.template read_from<kKeys>(by_row[row]);
          multiply<1, kPanelRows, kKeys>(gemm, &q_[first][row], *by_channel, depth, prefetcher);
          gemm.template write_to<kKeys>(by_row[row]);
        }
      }
      for (int64_t key = 0; key < smaller<int64_t>(kKeys, keys - first_key); key += kLanes)
        transpose<kKeys, kPanelRows>(&by_row[0][key], scores.by_key[first_key + key]);
    }
  }

  template <int kVectors>
  FMHA_NO_INLINE void gemm_qk_compensated(BufferedRows k, int keys, Scores& scores,
                                          Prefetcher& prefetcher) const {
    constexpr int kKeys = scalars_for(kVectors);
    const int channels = rows.params->q.channels;
    for (int64_t key = 0; key < keys; key += kKeys) {
      MicroKernel<Fp32Words, kKeys, kVectors> gemm;
      gemm.template write_to<kPanelRows>(scores.by_key[key]);
      for (int first = 0; first < channels; first += kProductsPerCarry) {
        multiply<kRowStride, 1>(gemm, k.rows[key] + first, q_[first],
                                smaller(kProductsPerCarry, channels - first), prefetcher);
        gemm.template carry_to<kPanelRows>(scores.by_key[key]);
      }
    }
  }
};
