// Loads one warp's steps of keys, straight to the lanes that multiply them. Each lane looks up one key or
// two, and hands their addresses to the lanes that need them.
#pragma once

#include "attention/key_finder.h"
#include "attention/warp.h"
#include "kernels/decode/mma.h"

namespace fmha {

// Each of a row's lanes multiplies kElemsPerVec adjacent keys. Of those, kPassKeys are looked up at a time.
template <class Traits>
struct LanesByKey {
  using Mma = MmaOf<Traits>;
  static constexpr int kPassKeys = smaller(Traits::kWarpSize / Mma::kLanesPerRow, Mma::kElemsPerVec);
  static constexpr int kKeys = Mma::kElemsPerVec / kPassKeys;

  static FMHA_DEVICE uint32_t key(uint32_t first_key, int pass) {
    const uint32_t thread = isa::thread_index();
    return first_key + thread / kPassKeys % Mma::kLanesPerRow * Mma::kElemsPerVec + pass * kPassKeys +
           thread % kPassKeys;
  }

  // The lane that looks up the `index`-th key of `lane_in_row`, in pass `index` / kPassKeys.
  static FMHA_DEVICE int lane_of(int lane_in_row, int index) {
    return lane_in_row * kPassKeys + index % kPassKeys;
  }
};

template <class Traits>
class DecodeLoader : public KvLoader<LanesByKey<Traits>> {
  using Mma = MmaOf<Traits>;
  using Arch = typename Traits::Arch;
  using Lanes = LanesByKey<Traits>;
  using Base = KvLoader<Lanes>;
  using Base::kv_;
  using Row = KvRow<GlobalAddress>;
  using LoadsK = LaneLoads<Traits, Mma::kKeyBlocks, Mma::kLoadsK, 4>;
  using LoadsV = LaneLoads<Traits, Mma::kChannelGroups, Mma::kLoadsV, Mma::kWordsV>;
  static constexpr bool kVectorized = Traits::kTakesVectorizedCache;
  static constexpr int kElems = Mma::kElemsPerVec;
  static_assert(!(Traits::kTakesKeyLists && kVectorized) &&
                Traits::kTakesSlotDescales == Traits::kInlinesSlotDescales);

 public:
  // The keys of a list have nothing in common, so each has a lookup of its own.
  struct ListedPages {
    PagedKv<GlobalAddress> of_pass[Lanes::kKeys];

    FMHA_DEVICE uint32_t key(int pass) const { return of_pass[pass].key(); }
    FMHA_DEVICE KvSlot slot(const PrefillParams& params, int pass) const {
      return of_pass[pass].slot(params);
    }
  };
  using Pages = std::conditional_t<Traits::kTakesKeyLists, ListedPages, typename Base::Pages>;

  // What the softmax needs to know of the keys that this lane has looked up.
  struct OwnKeys {
    float is_live[Lanes::kKeys], k_descale[Lanes::kKeys], v_descale[Lanes::kKeys];
  };

  // `first_index` is that of the warp's first step.
  FMHA_DEVICE DecodeLoader(const KvSource& kv, const WorkItem& work, const Warp<Traits>& warp,
                           uint32_t first_index, SharedAddress smem)
      : Base(kv),
        warp_(warp),
        finder_(kv, work),
        k_(smem + Traits::kLoadsOffsetK),
        v_(smem + Traits::kLoadsOffsetV) {
    FMHA_UNROLL
    for (int pass = 0; pass < Lanes::kKeys; ++pass) finder_.prefetch(Lanes::key(first_index, pass), pass);
  }

  // The warp's steps must come in order.
  FMHA_DEVICE Pages look_up(uint32_t first_index) {
    if constexpr (Traits::kTakesKeyLists) {
      Pages pages;
      FMHA_UNROLL
      for (int pass = 0; pass < Lanes::kKeys; ++pass) {
        const uint32_t index = Lanes::key(first_index, pass);
        const uint32_t key = finder_.key_at(
            index, index + Traits::kWarpsN * Traits::kStepN,
            [&](uint32_t listed) { return warp_.sees_listed(listed); }, pass);
        pages.of_pass[pass] = kv_.look_up(isa::reloaded(kv_.params), key);
      }
      return pages;
    } else {
      // ROCm 7.0 has no scalar registers left for the page table's fields, nor has 7.2 at D = 256.
      constexpr bool kReloads =
          Arch::kResultsInAgprs || (Arch::kHasScalarRegisters && Traits::kHeadDim > 128);
      return kv_.template look_up<Lanes>(kReloads ? isa::reloaded(kv_.params) : kv_.params, first_index);
    }
  }

  FMHA_DEVICE OwnKeys resolve(const Pages& pages) {
    OwnKeys own{};
    // Reloaded, since two caches' strides overflow the scalar registers.
    const PrefillParams& params = isa::reloaded(kv_.params);
    const PagedCache& cache = params.cache;
    KvSource kv = kv_;
    // Or ptxas would hold the head's address in each cache through the loop, and spill.
    if constexpr (!Arch::kHasScalarRegisters && Warp<Traits>::kSavesRegisters)
      kv.kv_head = isa::uniform(kv.kv_head);
    FMHA_UNROLL
    for (int pass = 0; pass < Lanes::kKeys; ++pass) {
      const uint32_t key = pages.key(pass);
      const KvSlot slot = pages.slot(params, pass);
      const bool is_live = Traits::kTakesKeyLists ? key != kNoKey : kv_.live.contains(key);
      met_bad_page_ |= slot.is_fault(is_live);
      k_rows_[pass] = or_zeros(kv.row(slot, cache.k, is_live));
      // A vector of keys lies in one page, and is loaded if any of them is live.
      v_rows_[pass] =
          or_zeros(kVectorized ? kv.row(slot, cache.v, kv_.live.overlaps(key - key % kElems, kElems),
                                        Traits::CacheFormat::kVecShift)
                               : kv.row(slot, cache.v, is_live));
      own.is_live[pass] = is_live;
      if constexpr (Traits::kTakesSlotDescales) {
        own.k_descale[pass] = load_descale(cache.k_descale, slot, is_live);
        own.v_descale[pass] = load_descale(cache.v_descale, slot, is_live);
      }
    }
    return own;
  }

  // Returns a function of the column, which gives the value that the lane that looked up its key has.
  static FMHA_DEVICE auto by_column(const float (&own)[Lanes::kKeys]) {
    return [&own, first_lane = isa::opaque(Lanes::lane_of(Mma::lane_in_row(lane()), 0))](int column) {
      return isa::shuffle(own[column / Lanes::kPassKeys], first_lane + column % Lanes::kPassKeys);
    };
  }

  // The same, as `scale_by_key` takes it. A descale that is not for each slot gives 1.
  static FMHA_DEVICE auto factors(float (&descales)[Lanes::kKeys], const DescaleView& view) {
    FMHA_UNROLL
    for (float& descale : descales) descale = view.per_slot ? descale : 1.0f;
    if constexpr (Lanes::kKeys == 1) {
      return descales[0];
    } else {
      return by_column(descales);
    }
  }

  FMHA_DEVICE void load_k() {
    const CacheView& view = kv_.params.cache.k;
    const int group = Mma::lane_group(lane()), in_row = Mma::lane_in_row(lane());
    const int own_vecs = kRepeatsTests ? in_row : 0;
    const int channels = kRepeatsTests ? isa::opaque(view.channels - own_vecs * kElems) : view.channels;
    FMHA_UNROLL
    for (int block = 0; block < Mma::kKeyBlocks; ++block) {
      const Row row = row_from(k_rows_, group / Mma::kBlockColumns, block * Mma::kBlockColumns,
                               group % Mma::kBlockColumns);
      FMHA_UNROLL
      for (int load = 0; load < Mma::kLoadsK; ++load) {
        const int vec =
                      Traits::channel_group(load, Mma::kLoadsK, warp_.d_split()) * Mma::kLanesPerRow + in_row,
                  tested_vec = vec - own_vecs;
        const bool in_head = tested_vec * kElems < channels;
        k_.start(block, load, row.address + vec * (kVectorized ? view.channel_stride : kVecBytes),
                 in_head & row.is_readable, kv_.zeros);
      }
    }
    k_.commit();
  }

  FMHA_DEVICE void load_v() {
    const CacheView& view = kv_.params.cache.v;
    FMHA_UNROLL
    for (int load = 0; load < Mma::kLoadsV; ++load) {
      const Row row = row_from(v_rows_, Mma::lane_in_row(lane()), load, 0);
      FMHA_UNROLL
      for (int group = 0; group < Mma::kChannelGroups; ++group) {
        // Channels past the head size are never written out, so any will do for them.
        const int channel =
            smaller(warp_.first_channel() +
                        (group * Mma::kLaneGroups + Mma::lane_group(lane())) * Mma::kGroupChannels,
                    view.channels - Mma::kGroupChannels);
        v_.start(group, load, row.address + channel * (kVectorized ? view.channel_stride : Mma::kElemBytes),
                 row.is_readable, kv_.zeros);
      }
    }
    v_.commit();
  }

  // These two wait for the step that was loaded last.

  FMHA_DEVICE const LoadsK& k() const {
    k_.wait();
    return k_;
  }

  FMHA_DEVICE const LoadsV& v(uint32_t first_key) {
    v_.wait();
    if constexpr (kVectorized) {
      // Its vectors bring dead keys along.
      if (FMHA_RARELY(!kv_.live.covers(first_key, Traits::kStepN))) {
        const auto live = mask_of_keys<Mma::kElemBytes>(kv_.live.bits(first_key + Mma::key_of(lane(), 0)));
        FMHA_UNROLL
        for (int group = 0; group < Mma::kChannelGroups; ++group)
          v_.set(group, 0, masked(v_.get(group, 0), live));
      }
    }
    return v_;
  }

  FMHA_DEVICE bool met_bad_page() const { return isa::any(met_bad_page_); }

  // The step after the last has been started like any other.
  FMHA_DEVICE void finish() const { LoadsK::wait_for_all(); }

 private:
  // Or each load's test of its channels would hold two scalar registers through the loop, and ROCm 7.2 would
  // spill. The lane's share then moves to the opaque side of the test, which leaves a constant on the other.
  static constexpr bool kRepeatsTests = Arch::kHasScalarRegisters && !Arch::kResultsInAgprs &&
                                        Traits::kHeadDim > 128 && !Traits::CacheFormat::kIsQuantized;

  static FMHA_DEVICE uint32_t lane() {
    // ROCm 7.0 would keep each load's offset and test, and spill. So would ptxas in the larger FP8 kernels.
    constexpr bool kIsOpaque =
        Arch::kResultsInAgprs || (!Arch::kHasScalarRegisters && Traits::CacheFormat::kIsQuantized &&
                                  (Traits::kWarpHeadDim > 128 || Traits::kTakesKeyLists));
    return uint32_t(kIsOpaque ? isa::opaque(isa::thread_index()) : isa::thread_index()) % Traits::kWarpSize;
  }

  // It gives 0 where there is none to read, since a branch would make the warp wait for its other loads.
  FMHA_DEVICE float load_descale(const DescaleView& view, const KvSlot& slot, bool is_live) const {
    const bool wanted = view.per_slot & slot.is_readable(is_live);
    return load<float>(
        wanted ? view.slot_address<GlobalAddress>(slot.page_or_zero(is_live), slot.token(), kv_.kv_head)
               : kv_.zeros);
  }

  FMHA_DEVICE Row or_zeros(Row row) const { return {row.or_else(kv_.zeros), row.is_readable}; }

  // The row of key `index` + `own_index` of `lane_in_row`. Only `index` is the same in all lanes. A linear
  // row that must not be read is the row of zeros by now, but a vectorized one would reach beyond that.
  static FMHA_DEVICE Row row_from(const Row (&rows)[Lanes::kKeys], int lane_in_row, int index,
                                  int own_index) {
    const Row& given = rows[index / Lanes::kPassKeys];
    const int source = Lanes::lane_of(lane_in_row, index) + own_index;
    return {isa::shuffle(given.address, source),
            !kVectorized || isa::shuffle(float(given.is_readable), source) != 0};
  }

  const Warp<Traits>& warp_;
  KeyFinder<Traits, Lanes::kKeys> finder_;
  Row k_rows_[Lanes::kKeys], v_rows_[Lanes::kKeys];
  bool met_bad_page_ = false;
  LoadsK k_;
  LoadsV v_;
};

}  // namespace fmha
