// Brings a tile of any cache into shared memory, in the form that PlainStaging leaves there. It goes
// through registers, to widen FP8 and transpose a vectorized V.
#pragma once

#include "attention/chunks.h"
#include "pipeline/arguments.h"
#include "pipeline/pages.h"

namespace fmha {

template <class Tile>
class GeneralStaging {
  using Pages = PageLookup<Tile>;
  static_assert(Pages::kPasses == 1);

 public:
  FMHA_DEVICE GeneralStaging(const PrefillParams& params, int kv_head, VisibleKeys live, GlobalAddress filler)
      : params_(params), kv_head_(kv_head), live_(live), zeros_(filler) {}

  FMHA_DEVICE void start(const Pages& pages, SharedAddress) {
    const PrefillParams& params = isa::reloaded(params_);
    const PagedCache& cache = params.cache;
    const uint32_t key = pages.key(0), token = pages.entry(0).token;
    const int64_t found = params.batch.page_table.value(pages.entry(0).page);
    const int64_t page = in_pool(cache, found) ? found : 0;
    usable_keys_ = in_pool(cache, found) ? uint32_t(live_.bits(key - key % 8)) & 0xFF : 0;

    load_chunks(keys_, cache.k, page, token, 0, is_usable());
    // A vectorized V keeps eight keys of a channel together, and they share a page. Their threads
    // split each 8 x 8 block by channel and not by key.
    const bool by_channel = !cache.v.is_linear();
    load_chunks(values_, cache.v, page, by_channel ? token - token % 8 : token, by_channel ? key % 8 : 0,
                by_channel ? usable_keys_ != 0 : is_usable());
  }

  FMHA_DEVICE void finish(SharedAddress stage) {
    const PagedCache& cache = isa::reloaded(params_).cache;
    const uint32_t chunk = isa::opaque(Pages::chunk(0));
    const uint32_t value_chunk = cache.v.is_linear() ? chunk : isa::opaque(Pages::key_in_tile(0)) / 8;
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const Words<4> keys = widened(keys_[panel], cache.k.type, chunk % 2);
      store(Pages::place(stage, 0, panel),
            is_usable() ? keys : Words<4>{kNanPair, kNanPair, kNanPair, kNanPair});
      values_[panel] = widened(values_[panel], cache.v.type, value_chunk % 2);
    }
    if (!cache.v.is_linear()) return store_values_by_channel(stage + Tile::kValuesOffset);
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      store(Pages::place(stage + Tile::kValuesOffset, 0, panel), values_[panel]);
    }
  }

 private:
  using Chunks = Words<4>[Tile::kPanels];

  FMHA_DEVICE bool is_usable() const { return usable_keys_ >> Pages::key_in_tile(0) % 8 & 1; }

  FMHA_DEVICE void load_chunks(Chunks& chunks, const CacheView& view, int64_t page, uint32_t token,
                               int channel_in_chunk, bool wanted) const {
    const int first_channel = isa::opaque(Pages::chunk(0) * kChunkChannels + channel_in_chunk);
    constexpr int kPanelChannels = Tile::kPanelChunks * kChunkChannels;
    const int64_t panel_stride = (kPanelChannels >> view.channel_shift) * view.channel_stride;
    const int64_t offset = view.slot_offset(page, token, kv_head_) + view.channel_offset(first_channel);
    GlobalAddress source = GlobalAddress(view.data) + (offset & -kChunkBytes);
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel, source = source + panel_stride) {
      const bool in_head = first_channel + panel * kPanelChannels < view.channels;
      chunks[panel] = load<Words<4>>(wanted && in_head ? source : zeros_);
    }
  }

  // An FP8 chunk is one half of the 16 bytes that were loaded. Were there a branch to narrower loads, AMD's
  // compilers would wait in it for the loads of the other.
  static FMHA_DEVICE Words<4> widened(Words<4> loaded, DType stored, bool second_half) {
    if (!is_fp8(stored)) return loaded;
    const uint32_t a = loaded.word[0], b = loaded.word[1], c = loaded.word[2], d = loaded.word[3];
    return widen_chunk<Tile>({second_half ? c : a, second_half ? d : b, 0, 0}, stored);
  }

  FMHA_DEVICE void store_values_by_channel(SharedAddress tile) const {
    const uint32_t key = isa::opaque(Pages::key_in_tile(0));
    FMHA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const SharedAddress place = tile + (Tile::offset(key - key % 8 + i, Pages::chunk(0)) + key % 8 * 2);
      FMHA_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const uint16_t value = uint16_t(values_[panel].word[i / 2] >> i % 2 * 16);
        store(place + panel * Tile::kPanelBytes, usable_keys_ >> i & 1 ? value : uint16_t{0});
      }
    }
  }

  const PrefillParams& params_;
  int kv_head_;
  VisibleKeys live_;
  GlobalAddress zeros_;
  Chunks keys_, values_;
  uint32_t usable_keys_;  // a bit for each of the eight aligned keys around this thread's
};

}  // namespace fmha
