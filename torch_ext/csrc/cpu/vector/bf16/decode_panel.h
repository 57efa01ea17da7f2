// The decode panel's GEMMs in bf16. K and V go from the cache to the dot products through registers alone.
#pragma once

#include "cpu/vector/bf16/operands.h"
#include "cpu/vector/decode_panel.h"

class Bf16DecodePanel : public DecodePanel<kBlockChannels> {
 public:
  using Keys = RowsInPlace;
  using Values = RowsInPlace;
  static constexpr bool kHasLessRange = true;

  FMHA_NO_INLINE void start(Fp32Row*, Prefetcher& prefetcher) {
    for (int64_t row = 0; row < gemm_rows(); ++row) {
      prefetcher.step();
      Bf16Words::read_query(rows, smaller<int>(row, rows.count() - 1), q_[row]);
    }
    clear_sums();
  }

  void gemm_qk(RowsInPlace::View k, int keys, Scores& scores, Prefetcher& prefetcher) const {
    run_for_narrow_type<GemmQk>(cache_type(), *this, k.rows, keys, scores, prefetcher);
    if (k.descales) descale(scores, k.descales);
  }

  void gemm_pv(Scores& p, RowsInPlace::View v, int keys, Prefetcher& prefetcher) {
    static_assert(kSmallTileKeys == 2 * kLanes, "a row of P becomes one vector of words");
    if (v.descales) descale(p, v.descales);
    for (int64_t row = 0; row < rows.count(); ++row)
      write(p.by_row[row], to_words(read(p.by_row[row]), read(p.by_row[row] + kLanes)));
    run_for_narrow_type<GemmPv>(cache_type(), *this, p, v.rows, keys, prefetcher);
  }

  // Calls `finish(rows, row, state, P.V)` for each row.
  template <class Finish>
  void for_each_result(Fp32Row*, const Finish& finish) const {
    for (int row = 0; row < rows.count(); ++row) finish(rows, row, state_of(row), out_[row]);
  }

 private:
  // A block of rows and keys has a vector of sums for each pair, whose lanes are then added up.
  struct GemmQk {
    template <DType kType, int kRows = kBlockRows>
    FMHA_NO_INLINE static void run(const Bf16DecodePanel& panel, const char* const* k, int keys,
                                   Scores& scores, Prefetcher& prefetcher, int64_t row = 0) {
      constexpr int kKeys = kLanes / kRows;
      const BlockReader<kType> read_block;
      const int64_t channels = panel.rows.params->q.channels;
      for (; row + kRows <= panel.gemm_rows(); row += kRows) {
        Prefetcher::Pace pace(prefetcher);
        for (int64_t key = 0; key < keys; key += kKeys) {
          Floats sums[kRows * kKeys];
          FMHA_UNROLLED
          for (int i = 0; i < kRows * kKeys; ++i) sums[i] = Floats{};
          for (int64_t channel = 0; channel < channels; channel += kBlockChannels) {
            Floats q[2][kRows];
            FMHA_UNROLLED
            for (int i = 0; i < 2 * kRows; ++i)
              q[i % 2][i / 2] = in_register(read(panel.q_[row + i / 2] + channel / 2 + i % 2 * kLanes));
            FMHA_UNROLLED
            for (int j = 0; j < kKeys; ++j) {
              pace.keep<kBlockChannels * element_size(kType)>(j);
              const Block block = read_block(k[key + j], {channel, channels});
              FMHA_UNROLLED
              for (int step = 0; step < 2 * kRows; ++step) {
                const int half = step / kRows, i = step % kRows;
                sums[i * kKeys + j] =
                    in_register(dot_add(block.words[half], q[half][i], sums[i * kKeys + j]));
              }
            }
          }
          const Floats all = sums_of_lanes(sums) * panel.rows.q_factor;
          FMHA_UNROLLED
          for (int i = 0; i < kRows; ++i) {
            std::memcpy(&scores.at(row + i, key),
                        reinterpret_cast<const char*>(&all) + i * sizeof all / kRows, sizeof all / kRows);
          }
        }
      }
      if constexpr (kRows > 1) {
        if (row < panel.gemm_rows()) run<kType, kRows / 2>(panel, k, keys, scores, prefetcher, row);
      }
    }
  };

  // A key past the tile's end has P and V of 0.
  struct GemmPv {
    template <DType kType, int kRows = kBlockRows>
    FMHA_NO_INLINE static void run(Bf16DecodePanel& panel, const Scores& p, const char* const* v, int keys,
                                   Prefetcher& prefetcher, int64_t row = 0) {
      const BlockReader<kType> read_block;
      const int64_t channels = panel.rows.params->out.channels;
      for (; row + kRows <= panel.gemm_rows(); row += kRows) {
        Prefetcher::Pace pace(prefetcher);
        for (int64_t channel = 0; channel < channels; channel += kBlockChannels) {
          const BlockChannels part(channel, channels);
          MicroKernel<Bf16Words, kRows, 4> gemm;
          for (int64_t pair = 0; 2 * pair < keys; ++pair) {
            pace.keep<2 * kBlockChannels * element_size(kType)>(0);
            Floats words[4];
            pair_keys(read_block(v[2 * pair], part), read_block(v[2 * pair + 1], part), words);
            gemm.template add<kSmallTileKeys>(p.by_row[row] + pair, words);
          }
          panel.add_to_output(gemm.sums, row, channel);
        }
      }
      if constexpr (kRows > 1) {
        if (row < panel.gemm_rows()) run<kType, kRows / 2>(panel, p, v, keys, prefetcher, row);
      }
    }
  };
};
