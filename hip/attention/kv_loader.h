// What all loaders of K and V share. A loader is made from a KvSource, and a main loop takes each tile
// through the same steps, in whatever overlap suits it:
//
//   look_up            starts to read the tile's page ids
//   resolve            checks those ids, and turns them into addresses
//   load_k, load_v     start to load the data, in the kernel's CacheFormat
//   finish             waits for what is in flight, and dequantizes it if that is still to do
//
// A slot that is dead, or whose page id is bad, is never read. In its place V reads as zeros. K either reads
// as NaN, which masking discards for a dead key, or reads as zeros, and the loader then reports
// `met_bad_page`.
#pragma once

#include "arch/arch.h"
#include "attention/arguments.h"
#include "attention/filler.h"
#include "attention/kv_format.h"
#include "attention/tile_range.h"
#include "core/paged_kv.h"

namespace fmha {

// One KV head of one request. Use it only if `live` has a key, because otherwise the table may have no entry.
struct KvSource {
  const PrefillParams& params;
  int64_t table_offset;
  int kv_head;
  VisibleKeys live;
  GlobalAddress zeros;
  MaxPageTableIdx max_page_table_idx;

  FMHA_DEVICE KvSource(const PrefillParams& params, const WorkItem& work, const TileRange& range,
                       MaxPageTableIdx max_page_table_idx)
      : params(params),
        table_offset(work.request.table_offset),
        kv_head(work.kv_head),
        live(range.live),
        zeros(row_of_zeros()),
        max_page_table_idx(max_page_table_idx) {}

  // `own_params` are these params, perhaps reloaded or copied.
  template <class LaneMap = OneKey>
  FMHA_DEVICE PagedKv<GlobalAddress, LaneMap> look_up(const PrefillParams& own_params,
                                                      uint32_t first_key) const {
    return {own_params, table_offset, first_key, max_page_table_idx};
  }

  FMHA_DEVICE KvRow<GlobalAddress> row(const KvSlot& slot, const CacheView& view, bool is_live,
                                       int token_shift = 0) const {
    return slot.row<GlobalAddress>(view, kv_head, is_live, token_shift);
  }

  // For a tile that is both K and V. A dead key must give zeros as V, and a bad page id NaN as K.
  FMHA_DEVICE GlobalAddress row_or_filler(const KvSlot& slot, const CacheView& view, bool is_live) const {
    return row(slot, view, is_live).or_else(is_live ? nans() : zeros);
  }

  FMHA_DEVICE GlobalAddress nans() const { return zeros + kFillerRowBytes; }
};

template <class LaneMap>
class KvLoader {
 public:
  using Pages = PagedKv<GlobalAddress, LaneMap>;

  FMHA_DEVICE explicit KvLoader(const KvSource& kv) : kv_(kv) {}

  static FMHA_DEVICE Pages look_up(const KvSource& kv, uint32_t first_key) {
    return kv.look_up<LaneMap>(kv.params, first_key);
  }

 protected:
  const KvSource kv_;
};

// A vectorized V keeps 16 bytes of keys together, dead ones too. This has all bits set in those whose bit
// in `live` is.
template <int kElemBytes>
FMHA_DEVICE Words<4> mask_of_keys(uint32_t live) {
  constexpr int kBits = 8 * kElemBytes;
  Words<4> mask{};
  FMHA_UNROLL
  for (int key = 0; key < kVecBytes / kElemBytes; ++key) {
    mask.word[key * kBits / 32] |= (live >> key & 1) * ((1u << kBits) - 1) << key * kBits % 32;
  }
  return mask;
}

}  // namespace fmha
