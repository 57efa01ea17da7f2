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
    if (has_list_) entries_[i] = list_.load_entry(list_.entry_address(index));
  }

  // The key at the index that was prefetched, or kNoKey if it is dead. It then prefetches `next_index`.
  // `is_visible(key)` is about the list's token.
  template <class IsVisible>
  FMHA_DEVICE uint32_t key_at(uint32_t index, uint32_t next_index, IsVisible is_visible, int i = 0) {
    uint32_t key = live_.contains(index) ? index : kNoKey;
    GlobalAddress next_entry = row_of_zeros();
    if (has_list_) {
      const uint32_t listed = key == kNoKey ? kNoKey : list_.key_at(index, entries_[i]);
      key = is_visible(listed) ? listed : kNoKey;
      next_entry = list_.entry_address(next_index);
    }
    if (has_list_ || kLoadsWithoutList) entries_[i] = list_.load_entry(next_entry);
    return key;
  }

 private:
  // Where loads return in order, a wait says how many may remain in flight, and the compiler takes the lower
  // count of the two paths. A call with a list then waits for loads that it has just started. MLA is often
  // sparse, so there both paths load.
  static constexpr bool kLoadsWithoutList =
      Traits::kTakesKeyLists && Traits::kVInsideK && Traits::Arch::kLoadsReturnInOrder;

  // With one warp to a SIMD, nothing would hide the wait for the list's fields.
  using View =
      std::conditional_t<kLoadsWithoutList && Traits::kInterleavesMmas, KeyListsView, const KeyListsView&>;

  const bool has_list_;
  const VisibleKeys live_;
  KeyList<GlobalAddress, View> list_;
  RawIndex entries_[kKeys] = {};
};

}  // namespace fmha
