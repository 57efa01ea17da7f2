// Brings the keys of a cache in any format and layout into one stage of shared memory, a step at a time. Each
// vector waits a whole tile in registers, and is dequantized on its way out. The load of its successor starts
// at once, so loads are always in flight.
//
// A V that does not lie inside K replaces K once Q.K is done, since gfx942 has no room for both at D = 576.
#pragma once

#include "kernels/mla_sparse/gather.h"

namespace fmha {

template <class Traits>
class RegisterGatherLoader {
  using Passes = GatherPasses<Traits>;
  using Format = typename Traits::CacheFormat;
  static constexpr int kSteps = Traits::kBlockN / Traits::kStepN;
  // A small register file holds only one of K and V above D = 128. Each is then loaded while the other is
  // multiplied.
  static constexpr bool kAlternates =
      !Traits::Arch::kHasLargeRegisterFile && Traits::kHeadDim > 128 && !Traits::kVInsideK;
  static_assert(Traits::kStages == 1 && (kSteps == 1 || Traits::kVInsideK));

 public:
  FMHA_DEVICE RegisterGatherLoader(const KvSource& kv, const KeyGather<Traits>& gather, SharedAddress smem)
      : kv_(kv), stage_(smem) {
    FMHA_UNROLL
    for (int step = 0; step < kSteps; ++step) replace(k_, kv_.params.cache.k, step, gather.next().k, false);
    if constexpr (!Traits::kVInsideK && !kAlternates)
      replace(v_, kv_.params.cache.v, 0, prefetched_v(gather.next()), false);
  }

  // These two store the current tile and start to load the next. Each needs a barrier before and after it.

  FMHA_DEVICE SharedAddress load_k(const KeyGather<Traits>& gather, int step) {
    const PagedCache& cache = isa::reloaded(kv_.params).cache;
    replace<!kAlternates>(k_, cache.k, step, gather.next().k, true);
    if constexpr (kAlternates) replace(v_, cache.v, 0, prefetched_v(gather.current()), false);
    return stage_;
  }

  // A V inside K loads zeros and drops them, since a branch round the loads would wait for K's.
  FMHA_DEVICE void load_v(const KeyGather<Traits>& gather) {
    const PagedCache& cache = isa::reloaded(kv_.params).cache;
    if (FMHA_RARELY(!cache.v.is_linear())) load_vectorized_v(cache.v, gather.current().v);
    replace<!kAlternates>(v_, cache.v, 0, prefetched_v(gather.next()),
                          cache.v.is_linear() & !cache.v_inside_k);
    if constexpr (kAlternates) replace(k_, cache.k, 0, gather.next().k, false);
  }

  FMHA_DEVICE void finish() const {}

 private:
  // A thread's share of a tile, as the cache stores it.
  template <int kChannels>
  struct Registers {
    static constexpr int kOperandVecs = kChannels / kVecElems;  // of a key
    static constexpr int kVecs = ceil_div(kChannels / Format::kElemsPerVec, Passes::kKeyThreads);
    Words<4> vecs[kSteps][Passes::kCount][kVecs];
  };

  FMHA_DEVICE GatheredRow prefetched_v(const GatheredKey& found) const {
    return {found.v.address, isa::reloaded(kv_.params).cache.v.is_linear() ? found.v.bytes : 0};
  }

  // Vector by vector, this stores what has waited, and loads the row `found` into the same registers.
  template <bool kLoads = true, class Held>
  FMHA_DEVICE void replace(Held& held, const CacheView& view, int step, GatheredRow found, bool stores) {
    const int64_t stride =
        Traits::kTakesVectorizedCache && view.channel_shift ? view.channel_stride : kVecBytes;
    FMHA_UNROLL
    for (int pass = 0; pass < Passes::kCount; ++pass) {
      const int key = Passes::key(pass), first = Passes::first_vec();
      const GatheredRow row = kLoads ? found.of_lane(step * Traits::kStepN + key) : found;
      GlobalAddress source = row.address + first * stride;
      FMHA_UNROLL
      for (int i = 0; i < Held::kVecs; ++i, source = source + Passes::kKeyThreads * stride) {
        Words<4>& vec = held.vecs[step][pass][i];
        if (stores)
          store_vec<Held::kOperandVecs>(stage_ + key * Traits::kKeyPitch, first, i * Passes::kKeyThreads, vec,
                                        view.type);
        const bool in_head = uint32_t(first + i * Passes::kKeyThreads) * kVecBytes < row.bytes;
        if constexpr (kLoads) vec = load<Words<4>>(in_head ? source : kv_.zeros);
        keep_load_order();
      }
    }
  }

  // The vector is number `own` + `offset` of its row. The latter is known at compile time.
  template <int kOperandVecs>
  static FMHA_DEVICE void store_vec(SharedAddress row, int own, int offset, Words<4> vec, DType stored) {
    const auto is_among = [&](int vecs) {
      return offset + Passes::kKeyThreads <= vecs || (offset < vecs && own + offset < vecs);
    };
    if (!Format::is_quantized(stored)) {
      if (is_among(kOperandVecs)) store(row + (own + offset) * kVecBytes, vec);
    } else if constexpr (Format::kMayBeQuantized) {
      if (is_among(kOperandVecs / 2)) {
        const TwoVecs operands = Format::template dequantize<Traits::kType>(vec, stored);
        store(row + (own + offset) * 2 * kVecBytes, operands.first);
        store(row + ((own + offset) * 2 + 1) * kVecBytes, operands.second);
      }
    }
  }

  // A vectorized V keeps several keys in a vector, of which a list may name any one. So it is loaded element
  // by element, and not ahead.
  FMHA_DEVICE void load_vectorized_v(const CacheView& view, GatheredRow found) const {
    FMHA_NO_UNROLL
    for (int pass = 0; pass < Passes::kCount; ++pass) {
      const GatheredRow row = found.of_lane(Passes::key(pass));
      FMHA_NO_UNROLL
      for (int channel = Passes::first_vec() * 2; channel < Traits::kHeadDimV;
           channel += Passes::kKeyThreads * 2) {
        const int bytes = element_size(view.type);
        uint32_t pair = 0;
        if (uint32_t(channel * bytes) < row.bytes) {
          const GlobalAddress source = row.address + channel * view.channel_stride;
          pair = load_bits(source, view.type) | load_bits(source + view.channel_stride, view.type)
                                                    << 8 * bytes;
        }
        store(stage_ + (Passes::key(pass) * Traits::kKeyPitch + channel * 2),
              Format::template to_operands<Traits::kType>(Words<4>{pair, 0, 0, 0}, view.type).word[0]);
      }
    }
  }

  const KvSource kv_;
  SharedAddress stage_;
  Registers<Traits::kHeadDim> k_;
  Registers<Traits::kHeadDimV> v_;
};

}  // namespace fmha
