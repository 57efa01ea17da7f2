// Reads `attn_mask` and `custom_mask`, a tile of one row at a time.
#pragma once

#include "cpu/vector/formats.h"
#include "cpu/vector/prefetcher.h"
#include "cpu/vector/shuffles.h"

// A request's part of `custom_mask`, which then reads as a bool `attn_mask` does.
inline AttnMaskView custom_mask_of(const PrefillParams& params, const Request& request) {
  AttnMaskView mask{};
  if (!params.batch.mask_indptr.present) return mask;
  mask.present = true;
  mask.key_stride = params.custom_mask_stride;
  mask.row_stride = request.kv_len * mask.key_stride;
  mask.data = static_cast<const char*>(params.custom_mask) + request.mask_start * mask.key_stride;
  return mask;
}

// One row's biases for a tile's keys, as `AttnMaskView::bias_at` gives them.
class BiasRow {
 public:
  // Those entries into the L1 cache, and the next tile's into the L2 cache.
  FMHA_ALWAYS_INLINE static void prefetch(const AttnMaskView& mask, HostAddress row, uint32_t first_key,
                                          int keys) {
    const int64_t bytes = has_adjacent_keys(mask) ? keys * mask.key_stride : 0;
    const uintptr_t first = uintptr_t(row.pointer) + first_key * mask.key_stride;
    for (uintptr_t line = first & -kLineBytes; line < first + bytes; line += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(line));
      __builtin_prefetch(reinterpret_cast<const void*>(line + bytes + kLineBytes - 1), 0, 2);
    }
  }

  FMHA_NO_INLINE void load(const AttnMaskView& mask, HostAddress row, uint32_t first_key, int keys) {
    const int whole = has_adjacent_keys(mask) ? keys / kLanes * kLanes : 0;
    const char* const first = (row + first_key * mask.key_stride).pointer;
    if (mask.is_additive) {
      run_for_wide_type<ReadFloats>(mask.type, first, whole, biases_);
    } else {
      for (int key = 0; key < whole; key += kLanes) {
        const Ints bytes = __builtin_convertvector(read_signed_bytes(first + key), Ints);
        write(biases_ + key, bytes == 0 ? splat(-kInfinity) : Floats{});
      }
    }
    for (int key = whole; key < keys; ++key) biases_[key] = mask.bias_at(row, first_key + key);
    std::fill(biases_ + keys, biases_ + round_up(keys, kLanes), biases_[0]);
    keys_ = keys;
  }

  Floats from(int64_t key) const { return read(biases_ + key); }

  bool is_all(float bias) const {
    Ints differs{};
    for (int key = 0; key < keys_; key += kLanes) differs |= from(key) != bias;
    return max_of_lanes(Floats(differs & 1 << 30))[0] == 0.0f;
  }

 private:
  static bool has_adjacent_keys(const AttnMaskView& mask) {
    return mask.key_stride == (mask.is_additive ? element_size(mask.type) : 1);
  }

  struct ReadFloats {
    template <DType kType>
    FMHA_ALWAYS_INLINE static void run(const char* source, int64_t keys, float* biases) {
      for (int64_t key = 0; key < keys; key += kLanes) {
        const Floats bias = read_as_floats<kType>(source + key * element_size(kType));
        const Floats moderate = -max_or_second(-max_or_second(bias, splat(-kHugeBias)), splat(-kHugeBias));
        write(biases + key, multiply_add(bias - moderate, splat(0.25f), moderate));
      }
    }
  };

  alignas(64) float biases_[kLargeTileKeys];
  int keys_;
};

// Scores are in base 2.
FMHA_ALWAYS_INLINE Floats with_biases(Floats scores, Floats biases) {
  return biases == -kInfinity ? biases : multiply_add(biases, splat(kLog2e), scores);
}

// Whether either mask by itself hides those keys from all those rows. Usually the first row settles it.
inline bool masks_hide_all(const PrefillParams& params, const Request& request, Range kv_heads,
                           Range packed_rows, uint32_t first_key, int keys) {
  const auto hides_all = [&](const AttnMaskView& mask) {
    const Range tokens = tokens_of(params, packed_rows);
    const int group = params.group.value(), first_head = kv_heads.begin * group;
    const int end_head = mask.head_stride ? kv_heads.end * group : first_head + 1;
    BiasRow row;
    for (int token = mask.row_stride ? tokens.begin : tokens.end - 1; token < tokens.end; ++token) {
      for (int head = first_head; head < end_head; ++head) {
        row.load(mask, mask.row_at<HostAddress>(request.index, head, token), first_key, keys);
        if (!row.is_all(-kInfinity)) return false;
      }
    }
    return true;
  };
  return keys > 0 && ((params.attn_mask.present && hides_all(params.attn_mask)) ||
                      (params.batch.mask_indptr.present && hides_all(custom_mask_of(params, request))));
}
