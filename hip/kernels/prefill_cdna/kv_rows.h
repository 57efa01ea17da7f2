// Finds the rows of K and V that a warp loads for a tile. Each lane finds one of them, all at once.
//
// A warp takes eight keys in each pass over a tile, with eight lanes to a key. V is one step behind K.
#pragma once

#include "attention/kv_loader.h"

namespace fmha {

// Under ALiBi a row's scores rise towards its own position. In ascending order, a steep slope would force a
// rescale in every step.
template <class Traits>
constexpr bool kStepsDescend = Traits::kInlinesAlibi;

// Of the work item's nth step. `range` counts steps, and n may lie just outside it.
template <class Traits>
FMHA_DEVICE uint32_t first_key_of_step(const TileRange& range, uint32_t n) {
  return range.tiles.first_key(kStepsDescend<Traits> ? range.end - 1 - n : range.begin + n);
}

template <class Traits>
class KvRows : public KvLoader<OneKey> {
  using Format = typename Traits::CacheFormat;
  static_assert(!Traits::kTakesKeyLists);

 public:
  static constexpr int kPassThreads = smaller(Traits::kThreads, Traits::kBlockN* Traits::kAtomVecs);
  static constexpr int kPassKeys = kPassThreads / Traits::kAtomVecs, kPasses = Traits::kBlockN / kPassKeys;
  static constexpr int kWarpKeys = Traits::kWarpSize / Traits::kAtomVecs;

  struct Row {
    GlobalAddress address;
    uint32_t slot_mask;  // all ones, or zero for a filler row
  };

  // `range` counts steps.
  FMHA_DEVICE KvRows(const KvSource& kv, const TileRange& range)
      : KvLoader(kv),
        own_params_(kv.params),
        range_(range),
        filler_(kv.zeros + (finds_v() || holds_zeros() ? 0 : kFillerRowBytes)),
        head_{kv.zeros, 0, 0},
        row_{kv.zeros, 0} {
    const CacheView &k = kv.params.cache.k, &v = kv.params.cache.v;
    const GlobalAddress k_base = GlobalAddress(k.data) + kv.kv_head * k.head_stride,
                        v_base = GlobalAddress(v.data) + kv.kv_head * v.head_stride;
    head_.base = finds_v() ? v_base : k_base;
    head_.page_stride = finds_v() ? v.page_stride : k.page_stride;
    head_.token_stride = finds_v() ? v.token_stride : k.token_stride;
    const uint32_t step = key_in_tile() / Traits::kStepN - finds_v();
    step_ = kStepsDescend<Traits> ? range_.end - 1 - step : range_.begin + step;
  }

  // This takes the tiles in order, from the first. To count them costs less than to be told.
  FMHA_DEVICE void look_up() {
    pages_ = kv_.look_up(own_params_, range_.tiles.first_key(step_) + key_in_tile() % Traits::kStepN);
    step_ += (kStepsDescend<Traits> ? -1 : 1) * Traits::kBlockN / Traits::kStepN;
  }

  FMHA_DEVICE void resolve() {
    const KvSlot slot = pages_.slot(own_params_);
    const uint32_t key = pages_.key();
    const bool is_live = has_live_key(key, key + (finds_vectors() ? kWarpKeys - 1 : 0));
    const uint32_t token_steps = slot.token() >> (finds_vectors() ? Format::kVecShift : 0);
    const uint32_t in_vector = finds_vectors() ? slot.token() % Format::kElemsPerVec * Format::kElemBytes : 0;
    const auto row = slot.row(head_, is_live & !holds_zeros(), token_steps, in_vector);
    row_ = {row.or_else(filler_), row.is_readable ? ~0u : 0};
  }

  // The row that this lane loads in one pass, or zeros unless it is `wanted`. All lanes must ask together.
  FMHA_DEVICE Row row(int pass, bool of_v, bool wanted) const {
    const int first = uint32_t(isa::thread_index()) % Traits::kWarpSize / kKeyLanes * kKeyLanes;
    const int finder = first + (wanted ? 0 : kFinders) + (2 * pass + of_v);
    return {isa::shuffle(row_.address, finder),
            Traits::kTakesVectorizedCache
                ? bit_cast<uint32_t>(isa::shuffle(bit_cast<float>(row_.slot_mask), finder))
                : ~0u};
  }

 private:
  static constexpr int kKeyLanes = Traits::kAtomVecs;
  // Half of a key's lanes find its K and V of every pass. The others hold the row of zeros.
  static constexpr int kFinders = kKeyLanes / 2;
  static_assert(kFinders % (2 * kPasses) == 0);

  static FMHA_DEVICE bool finds_v() { return isa::thread_index() % 2; }
  static FMHA_DEVICE bool holds_zeros() { return isa::thread_index() & kFinders; }
  // A vectorized V keeps a vector of keys together in each channel, so a warp's eight keys have one row.
  static FMHA_DEVICE bool finds_vectors() { return Traits::kTransposedV && finds_v(); }

  // This has no short circuit, because a branch would make the lanes diverge.
  FMHA_DEVICE bool has_live_key(uint32_t first, uint32_t last) const {
    const VisibleKeys& live = range_.live;
    return (first < live.sink_end) | ((first < live.end) & (last >= live.begin));
  }

  static FMHA_DEVICE uint32_t key_in_tile() {
    const uint32_t thread = uint32_t(isa::thread_index()) % kPassThreads;
    const uint32_t key = thread / 2 % kPasses * kPassKeys + thread / kKeyLanes;
    return finds_vectors() ? key - key % kWarpKeys : key;
  }

  const PrefillParams own_params_;  // a copy, or the loop would load its fields again
  const TileRange& range_;
  GlobalAddress filler_;
  KvHead<GlobalAddress> head_;
  uint32_t step_;
  Pages pages_;
  Row row_;
};

}  // namespace fmha
