// Brings a tile of an FP8 cache into shared memory as bytes: K as it is, and V transposed.
#pragma once

#include "attention/kv_loader.h"
#include "kernels/fp8_matmul/mma.h"

namespace fmha {

template <class Traits>
class TransposingLoader : public KvLoader<OneKey> {
  using Mma = MmaOf<Traits>;
  // Each warp has 16 keys, which its lanes look up one each.
  static constexpr int kWarpKeysShift = 4, kWarpKeys = 1 << kWarpKeysShift, kKeyLanes = Traits::kAtomVecs;
  static constexpr int kVecs = kWarpKeys * kKeyLanes / Traits::kWarpSize;  // of a lane, in K and in V
  static constexpr bool kVectorized = Traits::kTakesVectorizedCache;
  static_assert(Traits::kBlockN == Traits::kMmaWarps * kWarpKeys && !Traits::kTakesKeyLists);

 public:
  using KvLoader::KvLoader;

  static FMHA_DEVICE Pages look_up(const KvSource& kv, uint32_t first_key) {
    return kv.look_up(kv.params, first_key + warp() * kWarpKeys + lane() % kWarpKeys);
  }

  FMHA_DEVICE void resolve(const Pages& pages) {
    // Reloaded, since two caches' strides overflow the scalar registers.
    const PrefillParams& params = isa::reloaded(kv_.params);
    cache_ = &params.cache;
    key_ = pages.key();
    slot_ = pages.slot(params);
    is_live_ = kv_.live.contains(key_);
  }

  FMHA_DEVICE void load_k(SharedAddress) {
    const CacheView& view = cache_->k;
    const KvRow<GlobalAddress> own = kv_.row(slot_, view, is_live_);
    const int vec = lane() % kKeyLanes;
    const int64_t offset = vec * (kVectorized ? view.channel_stride : kVecBytes);
    const bool in_head = vec * kVecBytes < view.channels;
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      const GlobalAddress source = isa::shuffle(own.address, own_key(i)) + offset;
      const bool wanted = isa::shuffle(float(own.is_readable), own_key(i)) != 0;
      const GlobalAddress filler = kv_.zeros + (in_head ? kFillerRowBytes : 0);
      k_[i] = load<Words<4>>(wanted && in_head ? source : filler);
    }
  }

  FMHA_DEVICE void load_v(SharedAddress) {
    const CacheView& view = cache_->v;
    if constexpr (kVectorized) {
      // The warp's keys are one vector in each channel, and lie in one page.
      readable_values_ = slot_.in_pool() ? uint32_t(kv_.live.bits(key_ - key_ % kWarpKeys)) & 0xFFFF : 0;
      load_vectorized_v(view, kv_.row(slot_, view, true, kWarpKeysShift).address);
    } else {
      load_linear_v(view, slot_.is_readable(is_live_) ? kv_.row(slot_, view, true).address : kv_.zeros);
    }
  }

  FMHA_DEVICE void finish(SharedAddress stage) const {
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      store(stage + Mma::k_offset(warp() * kWarpKeys + own_key(i), lane() % kKeyLanes), k_[i]);
    }
    if constexpr (kVectorized) {
      store_vectorized_v(stage + Traits::kSmemOffsetV);
    } else {
      store_linear_v(stage + Traits::kSmemOffsetV);
    }
    Mma::publish_stores();
  }

 private:
  static FMHA_DEVICE uint32_t lane() { return uint32_t(isa::thread_index()) % Traits::kWarpSize; }
  static FMHA_DEVICE uint32_t warp() { return uint32_t(isa::thread_index()) / Traits::kWarpSize; }

  static FMHA_DEVICE int own_key(int vec) { return (vec * Traits::kWarpSize + lane()) / kKeyLanes; }

  // Of a linear V, a lane takes eight channels of four keys. In a warp of 32 it does so twice.

  static FMHA_DEVICE int own_four_keys(int i) { return (i * Traits::kWarpSize + lane()) / 16; }

  FMHA_DEVICE void load_linear_v(const CacheView& view, GlobalAddress row) {
    // Channels past the head size are never written out, so any will do for them.
    const int channel = smaller<int>(lane() % 16 * 8, view.channels - 8);
    FMHA_UNROLL
    for (int i = 0; i < 2 * kVecs; ++i) {
      const auto bytes = load<Words<2>>(isa::shuffle(row, own_four_keys(i / 4) * 4 + i % 4) + channel);
      v_[i / 4 * 2].word[i % 4] = bytes.word[0];
      v_[i / 4 * 2 + 1].word[i % 4] = bytes.word[1];
    }
  }

  FMHA_DEVICE void store_linear_v(SharedAddress tile) const {
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      const Words<4> channels = transpose_bytes(v_[i]);
      const SharedAddress first =
          tile + (Mma::v_offset(lane() % 16 * 8 + i % 2 * 4, warp()) + own_four_keys(i / 2) * 4);
      FMHA_UNROLL
      for (int j = 0; j < 4; ++j) store(first + j * 16 * Traits::kAtomRowBytes, channels.word[j]);
    }
  }

  // A vectorized V has the warp's keys of a channel together already.

  static FMHA_DEVICE int own_channel(int i) {
    return lane() % 8 * 8 + (i * Traits::kWarpSize + lane()) / 8 % 8 + i * Traits::kWarpSize / 64 * 64;
  }

  FMHA_DEVICE void load_vectorized_v(const CacheView& view, GlobalAddress first) {
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) {
      const bool in_head = own_channel(i) < view.channels;
      const GlobalAddress source = first + own_channel(i) * view.channel_stride;
      v_[i] = load<Words<4>>(readable_values_ != 0 && in_head ? source : kv_.zeros);
    }
  }

  FMHA_DEVICE void store_vectorized_v(SharedAddress tile) const {
    Words<4> mask{~0u, ~0u, ~0u, ~0u};
    if (FMHA_RARELY(isa::any(readable_values_ != 0xFFFF))) mask = mask_of_keys<1>(readable_values_);
    FMHA_UNROLL
    for (int i = 0; i < kVecs; ++i) store(tile + Mma::v_offset(own_channel(i), warp()), masked(v_[i], mask));
  }

  const PagedCache* cache_;
  uint32_t key_;
  KvSlot slot_;
  bool is_live_;
  Words<4> k_[kVecs], v_[kVecs];
  uint32_t readable_values_;  // a bit for each of the warp's keys
};

}  // namespace fmha
