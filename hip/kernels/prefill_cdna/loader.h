// Brings tiles into shared memory in small tasks, which the main loop spreads among its MFMAs: `resolve`,
// `look_up`, and then each load of K and of V.
//
// A stage holds K of some steps, and V of the step before each. One load of a warp moves eight keys of a
// swizzle atom. Unless it is an asynchronous copy, its data waits a whole tile in registers, and is
// dequantized or transposed on its way out.
#pragma once

#include <utility>

#include "kernels/prefill_cdna/kv_rows.h"

namespace fmha {

template <class Traits>
class PipelinedLoader {
  using Rows = KvRows<Traits>;
  using Arch = typename Traits::Arch;
  using Format = typename Traits::CacheFormat;
  static_assert(Format::kIsQuantized == Format::kMayBeQuantized);
  static constexpr int kAtoms = Traits::kAtomsK + Traits::kAtomsV;
  // Where a pass needs only half of the warps, two groups of them take alternate atoms.
  static constexpr int kGroups = Traits::kThreads / Rows::kPassThreads;
  static constexpr int kPassLoads = ceil_div(kAtoms, kGroups), kLoads = Rows::kPasses * kPassLoads;

 public:
  // Asynchronous copies must end within their tile, and only at D = 128 does that outlast the latency of
  // memory. At 256 they serve the compilers that would run out of registers otherwise.
  static constexpr bool kCopiesAsync =
      Arch::kHasAsyncCopy && !Format::kIsQuantized && !Traits::kTakesVectorizedCache &&
      (Traits::kHeadDim == 128 || (Traits::kHeadDim == 256 && Arch::kResultsInAgprs));
  static_assert(kGroups == 1 || !(kCopiesAsync || Traits::kTransposedV));
  static constexpr int kAddressTasks = 2, kTasks = kAddressTasks + kLoads;

  // `range` counts steps.
  FMHA_DEVICE PipelinedLoader(const KvSource& kv, const TileRange& range)
      : k_(kv.params.cache.k),
        v_(kv.params.cache.v),
        range_(range),
        rows_(kv, range),
        row_{kv.zeros, 0},
        warp_(isa::uniform(isa::thread_index() / Traits::kWarpSize)) {
    rows_.look_up();
  }

  // Call this before the tasks, when there is nothing else to do while the first page ids are on their way.
  FMHA_DEVICE void start() {
    if constexpr (!kCopiesAsync) run_tasks<false>({}, 0, Tasks());
  }

  // All tasks in order, and then `finish`, fill `stage` with `tile`. Tiles must come in order, from 0.
  template <int kTask, bool kStores = true>
  FMHA_DEVICE void run_task(SharedAddress stage, uint32_t tile) {
    constexpr int kLoad = kTask - kAddressTasks, kNext = kLoad + 1;
    if constexpr (kTask == 0) rows_.resolve();
    if constexpr (kTask == 1) rows_.look_up();
    if constexpr (kLoad >= 0 && kCopiesAsync) {
      AsyncCopy<Traits>::start_for_warp(stage + (warp_ * Traits::kWarpSize * kVecBytes + offset_of(kLoad)),
                                        source_of(kLoad));
    } else if constexpr (kLoad >= 0) {
      if constexpr (kStores) store_loaded(kLoad, stage, tile);
      loaded_[kLoad] = load<Stored>(source_of(kLoad));
    }
    if constexpr (kNext >= 0 && kNext < kLoads) {
      const bool in_head = channel_of(kNext) < (is_v(kNext) ? v_.channels : k_.channels);
      row_ = rows_.row(kNext / kPassLoads, is_v(kNext), in_head);
    }
  }

  FMHA_DEVICE void run_all_tasks(SharedAddress stage, uint32_t tile) {
    run_tasks<true>(stage, tile, Tasks());
  }

  static FMHA_DEVICE void finish() {
    if constexpr (kCopiesAsync) AsyncCopy<Traits>::wait_for_all();
  }

 private:
  using Tasks = std::make_integer_sequence<int, kTasks>;
  using Stored = typename Format::EightElems;

  template <bool kStores, int... kTask>
  FMHA_DEVICE void run_tasks(SharedAddress stage, uint32_t tile, std::integer_sequence<int, kTask...>) {
    (run_task<kTask, kStores>(stage, tile), ...);
  }

  // Among those of K and then of V.
  FMHA_DEVICE int atom_of(int index) const {
    return index % kPassLoads * kGroups + (kGroups > 1 ? warp_ * Traits::kWarpSize / Rows::kPassThreads : 0);
  }

  FMHA_DEVICE bool is_v(int index) const { return atom_of(index) >= Traits::kAtomsK; }
  FMHA_DEVICE bool is_transposed(int index) const { return Traits::kTransposedV && is_v(index); }

  // From a thread's own address in the stage. Threads fill an atom in address order.
  static constexpr int offset_of(int index) {
    return index % kPassLoads * kGroups * Traits::kAtomBytes +
           index / kPassLoads * Rows::kPassThreads * kVecBytes;
  }

  // The lane loads this channel and the next seven, or this channel of eight keys.
  FMHA_DEVICE int channel_of(int index) const { return channel_in_atom(index) + first_channel(index); }

  FMHA_DEVICE int first_channel(int index) const {
    return (atom_of(index) - (is_v(index) ? Traits::kAtomsK : 0)) * Traits::kAtomChannels;
  }

  FMHA_DEVICE int channel_in_atom(int index) const {
    const uint32_t thread = isa::thread_index();
    if (is_transposed(index)) return thread % Traits::kWarpSize;
    return (thread % Traits::kAtomVecs ^ Traits::swizzle(thread / Traits::kAtomVecs)) * kVecElems;
  }

  FMHA_DEVICE GlobalAddress source_of(int index) const {
    if constexpr (Traits::kTakesVectorizedCache) {
      // This layout's strides would lead out of a filler row.
      const int64_t offset = (is_v(index) ? v_ : k_).channel_offset(channel_of(index));
      return row_.address + (offset & bit_cast<int64_t>(Words<2>{row_.slot_mask, row_.slot_mask}));
    }
    return row_.address + channel_in_atom(index) * Format::kElemBytes +
           first_channel(index) * Format::kElemBytes;
  }

  FMHA_DEVICE void store_loaded(int index, SharedAddress stage, uint32_t tile) const {
    Words<4> vec = Format::template to_operands<Traits::kType>(loaded_[index], k_.type);
    if (!is_transposed(index)) {
      // With the whole tile in registers, ROCm 7.2 has none at D = 256 to keep the thread's address in.
      constexpr bool kIsOpaque = !Arch::kHasAsyncCopy && Traits::kHeadDimV > 128 && !Arch::kResultsInAgprs;
      const int thread = kIsOpaque ? isa::opaque(isa::thread_index()) : isa::thread_index();
      if (atom_of(index) < kAtoms) store(stage + thread * kVecBytes + offset_of(index), vec);
      return;
    }
    const uint32_t own_key = warp_ * Rows::kWarpKeys, pass_key = index / kPassLoads * Rows::kPassKeys;
    const uint32_t step =
        tile * (Traits::kBlockN / Traits::kStepN) + (pass_key + own_key) / Traits::kStepN - 1;
    clear_dead_keys(vec, first_key_of_step<Traits>(range_, step) + own_key % Traits::kStepN);
    const SharedAddress first = stage + Traits::transposed_offset(own_key, channel_in_atom(index));
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int distance =
          Traits::kSmemOffsetV + Traits::transposed_offset(pass_key + 4 * half, first_channel(index));
      store(first + distance, Words<2>{vec.word[2 * half], vec.word[2 * half + 1]});
    }
  }

  // At the ends of the live keys, a channel's eight come with dead ones among them.
  FMHA_DEVICE void clear_dead_keys(Words<4>& vec, uint32_t first_key) const {
    if (!FMHA_RARELY((first_key < range_.live.begin) | (first_key + Rows::kWarpKeys > range_.live.end)))
      return;
    const uint32_t live = range_.live.bits(first_key);
    FMHA_UNROLL
    for (int i = 0; i < 4; ++i) {
      vec.word[i] &= (live >> 2 * i & 1 ? 0x0000FFFF : 0) | (live >> 2 * i & 2 ? 0xFFFF0000 : 0);
    }
  }

  const CacheView k_, v_;  // copies, or the loop would load their fields again
  const TileRange& range_;
  Rows rows_;
  typename Rows::Row row_;  // of the next load
  uint32_t warp_;
  Stored loaded_[kLoads];
};

}  // namespace fmha
