// Says which key an index of a TileRange stands for: that key itself, or with `key_indices` the one that the
// list names there. A list's entries are loaded a tile ahead.
#pragma once

#include "attention/kv_loader.h"

namespace fmha {

// A thread has `kKeys` indices in each tile.
template <class Traits, int kKeys = 1>
class KeyFinder {
 public:
  FMHA_DEVICE KeyFinder(const KvSource& kv, const WorkItem& work)
      : has_list_(has_key_lists<Traits>(kv.params)),
        live_(kv.live),
        list_(kv.params, work.request, query_row(kv.params, work, 0).token, kv.kv_head) {}

  FMHA_DEVICE void prefetch(uint32_t index, int i = 0) {
    if (has_list_) entries_[i] = list_.load_entry(index);
  }

  // The key at the index that was prefetched, or kNoKey if it is dead. It then prefetches `next_index`.
  // `is_visible(key)` is about the list's token.
  template <class IsVisible>
  FMHA_DEVICE uint32_t key_at(uint32_t index, uint32_t next_index, IsVisible is_visible, int i = 0) {
    uint32_t key = live_.contains(index) ? index : kNoKey;
    if (has_list_) {
      const uint32_t listed = list_.key_at(key, entries_[i]);
      key = is_visible(listed) ? listed : kNoKey;
      entries_[i] = list_.load_entry(next_index);
    }
    return key;
  }

 private:
  const bool has_list_;
  const VisibleKeys live_;
  KeyList<GlobalAddress> list_;
  RawIndex entries_[kKeys] = {};
};

}  // namespace fmha
