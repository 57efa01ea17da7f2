// The producer warpgroup's loads of Q, K and V. Each thread finds the address of one row, and eight lanes
// then copy each 128 bytes of it. A 16-bit cache is copied asynchronously, and a quantized one goes through
// registers.
#pragma once

#include "attention/kv_loader.h"

namespace fmha {

// A warp takes its share of a tile's `kRows` rows in passes, of kPassRows each.
template <class Traits, int kRows>
struct ProducerRows {
  static constexpr int kRowLanes = Traits::kAtomVecs, kPassRows = Traits::kWarpSize / kRowLanes;
  static constexpr int kPasses = kRows / Traits::kProducerWarps / kPassRows, kKeys = 1;
  static_assert(kRowLanes == 8 && kRowLanes % kPasses == 0);

  // Beside an output of 256 channels, the producer has no registers to keep what follows from this.
  static FMHA_DEVICE uint32_t thread() {
    const uint32_t index = Traits::kHeadDimV > 128 ? isa::opaque(isa::thread_index()) : isa::thread_index();
    return index % Traits::kLoaderThreads;
  }

  static FMHA_DEVICE uint32_t row_in_pass(uint32_t pass) {
    const uint32_t warp = thread() / Traits::kWarpSize, lane = thread() % Traits::kWarpSize;
    return (warp * kPasses + pass) * kPassRows + lane / kRowLanes;
  }

  // Of the lanes that copy together, the nth finds the row of their nth pass.
  static FMHA_DEVICE uint32_t own_row() { return row_in_pass(thread() % kPasses); }
  static FMHA_DEVICE uint32_t key(uint32_t first_key, int) { return first_key + own_row(); }
};

template <class Traits>
class ProducerLoader : public KvLoader<ProducerRows<Traits, Traits::kBlockN>> {
  using Base = KvLoader<ProducerRows<Traits, Traits::kBlockN>>;
  using Cache = typename Traits::CacheFormat;
  using Base::kv_;
  static_assert(!Traits::kTakesKeyLists && !Traits::kTakesVectorizedCache);
  static_assert(Cache::kIsQuantized == Cache::kMayBeQuantized);

 public:
  FMHA_DEVICE ProducerLoader(const KvSource& kv, const WorkItem& work) : Base(kv), work_(work) {}

  FMHA_DEVICE void resolve(const typename Base::Pages& pages) {
    const KvSlot slot = pages.slot(kv_.params);
    const bool is_live = kv_.live.contains(pages.key());
    k_row_ = kv_.row(slot, kv_.params.cache.k, is_live).or_else(kv_.nans());
    v_row_ = kv_.row(slot, kv_.params.cache.v, is_live).or_else(kv_.zeros);
  }

  // Each of these waits for a free stage of its pipeline, and hands it to the consumers.

  template <class Pipeline>
  FMHA_DEVICE void load_q(Pipeline& pipeline) const {
    const SharedAddress stage = pipeline.producer_acquire();
    const QueryRow query = query_row(kv_.params, work_, ProducerRows<Traits, Traits::kBlockM>::own_row());
    const auto row =
        kv_.params.q.template at<GlobalAddress>(work_.request.first_row + query.token, query.head);
    fill<Kv16Bit, Traits::kBlockM, Traits::kAtomsK>(pipeline, stage, row, kv_.params.q);
  }

  template <class Pipeline>
  FMHA_DEVICE void load_k(Pipeline& pipeline) const {
    fill<Cache, Traits::kBlockN, Traits::kAtomsK>(pipeline, pipeline.producer_acquire(), k_row_,
                                                  kv_.params.cache.k);
  }

  template <class Pipeline>
  FMHA_DEVICE void load_v(Pipeline& pipeline) const {
    fill<Cache, Traits::kBlockN, Traits::kAtomsV>(pipeline, pipeline.producer_acquire(), v_row_,
                                                  kv_.params.cache.v);
  }

  // No copy may outlive its thread.
  static FMHA_DEVICE void finish() { isa::wait_for_copies(); }

 private:
  // Channels past the head size become zeros.
  template <class Format, int kRows, int kAtoms, class Pipeline, class View>
  FMHA_DEVICE void fill(Pipeline& pipeline, SharedAddress stage, GlobalAddress own_row,
                        const View& view) const {
    using Rows = ProducerRows<Traits, kRows>;
    using Stored = typename Format::EightElems;
    const int channels = view.channels, vec = Rows::thread() % Rows::kRowLanes;
    FMHA_UNROLL
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const GlobalAddress first =
          isa::broadcast_among<Rows::kRowLanes>(own_row, pass) + vec * int(sizeof(Stored));
      // The swizzle repeats after two passes.
      const SharedAddress in_first_atom = stage + Traits::offset(Rows::row_in_pass(pass % 2), vec) +
                                          pass / 2 * 2 * Rows::kPassRows * Traits::kAtomRowBytes;
      FMHA_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        const bool in_head = vec * kVecElems + atom * Traits::kAtomChannels < channels;
        const SharedAddress destination = in_first_atom + atom * kRows * Traits::kAtomRowBytes;
        const GlobalAddress source = first + atom * Traits::kAtomChannels * Format::kElemBytes;
        if constexpr (Format::kIsQuantized) {
          const auto stored = load<Stored>(in_head ? source : kv_.zeros);
          store(destination, Format::template to_operands<Traits::kType>(stored, view.type));
        } else {
          isa::copy_to_shared(destination, source, in_head);
        }
      }
    }
    Format::kIsQuantized ? pipeline.producer_commit_stores() : pipeline.producer_commit_copies();
  }

  const WorkItem& work_;
  GlobalAddress k_row_, v_row_;
};

}  // namespace fmha
