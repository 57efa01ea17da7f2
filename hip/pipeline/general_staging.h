// Brings a tile of any cache into shared memory, in the form that PlainStaging leaves there. It goes
// through registers, to widen FP8, apply V's descales per slot and transpose a vectorized V.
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
    value_descale_ = 1.0f;
    if (cache.v_descale.per_slot && is_usable()) {
      value_descale_ = cache.v_descale.of_slot<GlobalAddress>(page, token, kv_head_);
    }
  }

  FMHA_DEVICE void finish(SharedAddress stage) {
    const PagedCache& cache = isa::reloaded(params_).cache;
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const Words<4> keys = widen_chunk<Tile>(keys_[panel], cache.k.type);
      store(Pages::place(stage, 0, panel),
            is_usable() ? keys : Words<4>{kNanPair, kNanPair, kNanPair, kNanPair});
      values_[panel] = widen_chunk<Tile>(values_[panel], cache.v.type);
    }
    if (cache.v_descale.per_slot) descale_values(cache.v.is_linear());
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
    GlobalAddress source = GlobalAddress(view.data) +
                           (view.slot_offset(page, token, kv_head_) + view.channel_offset(first_channel));
    const auto load_all = [&](DType same_width) {
      FMHA_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel, source = source + panel_stride) {
        const bool in_head = first_channel + panel * kPanelChannels < view.channels;
        chunks[panel] = load_chunk(wanted && in_head ? source : zeros_, same_width);
      }
    };
    // One branch around all the loads, so that their addresses need not all be held across one.
    is_fp8(view.type) ? load_all(DType::e4m3fn) : load_all(Tile::kType);
  }

  FMHA_DEVICE void descale_values(bool own_key_only) {
    const int lane = uint32_t(isa::opaque(isa::thread_index())) % Tile::kLanes;
    const int first_lane = lane - lane % (8 * Tile::kPanelChunks);
    float factors[kChunkChannels];
    FMHA_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) {
      factors[i] = isa::shuffle(value_descale_, own_key_only ? lane : first_lane + i * Tile::kPanelChunks);
    }
    FMHA_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel)
      values_[panel] = scale_chunk<Tile>(values_[panel], factors);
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
  float value_descale_;
};

}  // namespace fmha
