// Copies a tile of a 16-bit linear cache into shared memory.
//
// A slot that is dead, or whose page id is bad, is never read. Its K becomes NaN and its V zero:
// masking then discards a dead key's score, while a bad page makes the rows that see it NaN.
#pragma once

#include "arch/arch.h"
#include "pipeline/arguments.h"
#include "pipeline/pages.h"

namespace fmha {

template <class Tile>
class PlainStaging {
  using Pages = PageLookup<Tile>;
  using Copy = typename Arch<Tile>::ChunkCopy;

 public:
  FMHA_DEVICE PlainStaging(const PrefillParams& params, int kv_head, VisibleKeys live, GlobalAddress filler)
      : params_(params), kv_head_(kv_head), live_(live), zeros_(filler) {}

  FMHA_DEVICE void start_keys(const Pages& pages, SharedAddress stage) {
    start_rows(params_.cache.k, pages, zeros_ + kFillerRowBytes, stage, keys_);
  }

  FMHA_DEVICE void start_values(const Pages& pages, SharedAddress stage) {
    start_rows(params_.cache.v, pages, zeros_, stage + Tile::kValuesOffset, values_);
  }

  FMHA_DEVICE void start(const Pages& pages, SharedAddress stage) {
    start_keys(pages, stage);
    start_values(pages, stage);
  }

  FMHA_DEVICE void finish(SharedAddress stage) const {
    FMHA_UNROLL
    for (int i = 0; i < Pages::kPasses * Tile::kPanels; ++i) {
      const int pass = i / Tile::kPanels, panel = i % Tile::kPanels;
      keys_[pass][panel].finish(Pages::place(stage, pass, panel));
      values_[pass][panel].finish(Pages::place(stage + Tile::kValuesOffset, pass, panel));
    }
    Copy::wait_for_all();
  }

 private:
  using Copies = Copy[Pages::kPasses][Tile::kPanels];

  FMHA_DEVICE void start_rows(const CacheView& cache, const Pages& pages, GlobalAddress filler,
                              SharedAddress tile, Copies& copies) const {
    FMHA_UNROLL
    for (int pass = 0; pass < Pages::kPasses; ++pass) {
      const TableEntry& entry = pages.entry(pass);
      const int64_t page = params_.batch.page_table.value(entry.page);
      // No short circuit: a branch here would put the two addresses in scratch memory.
      const bool live = live_.contains(pages.key(pass)), usable = live & in_pool(params_.cache, page);
      // Unsigned, since an unusable page id may overflow this.
      const uint64_t offset = uint64_t(page) * cache.page_stride + uint64_t{entry.token} * cache.token_stride;
      const GlobalAddress slot = GlobalAddress(cache.data) + kv_head_ * cache.head_stride + offset;
      const GlobalAddress row = (usable ? slot : filler) + Pages::chunk(0) * kChunkBytes;
      FMHA_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const bool in_head = Pages::chunk(panel) * kChunkChannels < cache.channels;
        copies[pass][panel].start(Pages::place(tile, pass, panel), row + panel * Tile::kKeyBytes, in_head,
                                  zeros_);
      }
    }
  }

  const PrefillParams& params_;
  int kv_head_;
  VisibleKeys live_;
  GlobalAddress zeros_;
  Copies keys_, values_;
};

}  // namespace fmha
