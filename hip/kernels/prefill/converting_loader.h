// Brings a tile of a cache in any format and layout into shared memory, in the form that CopyingLoader leaves
// there. It goes through registers, where it dequantizes K and V, and transposes a vectorized V.
#pragma once

#include "kernels/prefill/tile_loader.h"

namespace fmha {

template <class Traits>
class ConvertingLoader : public TileLoader<Traits> {
  using Base = TileLoader<Traits>;
  using Threads = ThreadsByKey<Traits>;
  using Format = typename Traits::CacheFormat;
  using Base::kv_;
  static constexpr int kAtoms = Traits::kAtomsK;
  static_assert(Threads::kPasses == 1 && Traits::kAtomsV == kAtoms);

 public:
  using Base::Base;

  FMHA_DEVICE void resolve(const typename Base::Pages& pages) {
    // Reloaded, since two caches' strides overflow the scalar registers.
    const PrefillParams& params = isa::reloaded(kv_.params);
    cache_ = &params.cache;
    key_ = pages.key();
    const KvSlot slot = pages.slot(params);
    token_ = slot.token();
    page_ = slot.page_or_zero();
    readable_keys_ = slot.in_pool() ? uint32_t(kv_.live.bits(key_ - key_ % 8)) & 0xFF : 0;
  }

  FMHA_DEVICE void load_k(SharedAddress) { load_vecs(k_, cache_->k, token_, 0, is_readable()); }

  // A vectorized V keeps eight keys of a channel together, and they share a page. Their threads split each
  // 8 x 8 block by channel and not by key.
  FMHA_DEVICE void load_v(SharedAddress) {
    const bool transposed = !cache_->v.is_linear();
    load_vecs(v_, cache_->v, transposed ? token_ - token_ % 8 : token_, transposed ? key_ % 8 : 0,
              transposed ? readable_keys_ != 0 : is_readable());
  }

  FMHA_DEVICE void finish(SharedAddress stage) {
    const PagedCache& cache = isa::reloaded(kv_.params).cache;  // as in `resolve`
    // Opaque, or the choice of half would hold a mask in scalar registers through the loop.
    const uint32_t k_vec = isa::opaque(Threads::vec(0));
    const uint32_t v_vec = cache.v.is_linear() ? k_vec : isa::opaque(Threads::key_in_tile(0)) / 8;
    FMHA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      const Words<4> k = to_operands(k_[atom], cache.k.type, k_vec % 2);
      store(Threads::destination(stage, 0, atom),
            is_readable() ? k : Words<4>{kNanPair, kNanPair, kNanPair, kNanPair});
      v_[atom] = to_operands(v_[atom], cache.v.type, v_vec % 2);
    }
    if (!cache.v.is_linear()) return store_transposed_v(stage + Traits::kSmemOffsetV);
    FMHA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom)
      store(Threads::destination(stage + Traits::kSmemOffsetV, 0, atom), v_[atom]);
  }

  // Those of key `first_key` + lane % 32, where K or V has one for each slot.
  static FMHA_DEVICE KeyDescales load_descales(const KvSource& kv, uint32_t first_key) {
    static_assert(Traits::kBlockN == 32);
    if (!(kv.params.cache.k_descale.per_slot || kv.params.cache.v_descale.per_slot)) return {};
    // Beside an output of 256 channels, a small register file has no room to keep the lane's key.
    constexpr bool kIsOpaque = !Traits::Arch::kHasLargeRegisterFile && Traits::kHeadDimV > 128;
    const uint32_t thread = kIsOpaque ? isa::opaque(isa::thread_index()) : isa::thread_index();
    const uint32_t key = first_key + thread % 32;
    const KvSlot slot = kv.look_up(kv.params, key).slot(kv.params);
    if (!kv.live.contains(key) || !slot.in_pool()) return {};
    const auto of_slot = [&](const DescaleView& descale) {
      return descale.per_slot ? descale.of_slot<GlobalAddress>(slot.page_or_zero(), slot.token(), kv.kv_head)
                              : 1.0f;
    };
    const PagedCache& cache = isa::reloaded(kv.params).cache;  // most calls never need the descales' fields
    return {of_slot(cache.k_descale), of_slot(cache.v_descale)};
  }

 private:
  using Vecs = Words<4>[kAtoms];

  FMHA_DEVICE bool is_readable() const { return readable_keys_ >> Threads::key_in_tile(0) % 8 & 1; }

  FMHA_DEVICE void load_vecs(Vecs& vecs, const CacheView& view, uint32_t token, int channel_in_vec,
                             bool wanted) const {
    // Opaque, or each atom's offset and bounds test would be held through the loop.
    const int first_channel = isa::opaque(Threads::vec(0) * kVecElems + channel_in_vec);
    const int64_t atom_stride = (Traits::kAtomChannels >> view.channel_shift) * view.channel_stride;
    const int64_t offset = view.slot_offset(page_, token, kv_.kv_head) + view.channel_offset(first_channel);
    GlobalAddress source = GlobalAddress(view.data) + (offset & -kVecBytes);
    FMHA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom, source = source + atom_stride) {
      const bool in_head = first_channel + atom * Traits::kAtomChannels < view.channels;
      vecs[atom] = load<Words<4>>(wanted && in_head ? source : kv_.zeros);
    }
  }

  // Eight quantized elements are one half of the 16 bytes that were loaded. If there were a branch to
  // narrower loads, AMD's compilers would wait in it for the loads of the other branch.
  static FMHA_DEVICE Words<4> to_operands(Words<4> loaded, DType stored, bool second_half) {
    if (!Format::is_quantized(stored)) return loaded;
    const uint32_t a = loaded.word[0], b = loaded.word[1], c = loaded.word[2], d = loaded.word[3];
    return Format::template dequantize<Traits::kType>(Words<2>{second_half ? c : a, second_half ? d : b},
                                                      stored);
  }

  FMHA_DEVICE void store_transposed_v(SharedAddress tile) const {
    const uint32_t key = isa::opaque(Threads::key_in_tile(0));  // or eight addresses would be held
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const SharedAddress first = tile + (Traits::offset(key - key % 8 + i, Threads::vec(0)) + key % 8 * 2);
      FMHA_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        const uint16_t value = uint16_t(v_[atom].word[i / 2] >> i % 2 * 16);
        store(first + atom * Traits::kAtomBytes, readable_keys_ >> i & 1 ? value : uint16_t{0});
      }
    }
  }

  const PagedCache* cache_;
  int64_t page_;
  uint32_t key_, token_;
  uint32_t readable_keys_;  // a bit for each of the eight aligned keys around this thread's
  Vecs k_, v_;
};

}  // namespace fmha
