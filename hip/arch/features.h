// What a call may need of a kernel beyond causal or sliding-window attention over a linear cache.
#pragma once

namespace fmha {

// One bit each.
enum Feature : unsigned {
  kVectorizedCache = 1 << 0,
  kSlotDescales = 1 << 1,  // per page or per token
  kSoftCap = 1 << 2,
  kAlibi = 1 << 3,
  kCustomMask = 1 << 4,
  kBatchInvariant = 1 << 5,
  kFp8Matmul = 1 << 6,  // a permission: a kernel without it may still take the call
  kChunks = 1 << 7,
  kChunkEnds = 1 << 8,  // chunks in a call that is not causal
  kKeySpans = 1 << 9,
  kKeyLists = 1 << 10,
  kValuesInsideKeys = 1 << 11,  // a permission too
};

constexpr const char* kFeatureNames[] = {"vectorized_cache", "slot_descales",   "soft_cap",    "alibi",
                                         "custom_mask",      "batch_invariant", "fp8_matmul",  "chunks",
                                         "chunk_ends",       "key_spans",       "key_indices", "v_inside_k"};
constexpr unsigned kPermissions = kFp8Matmul | kValuesInsideKeys;
constexpr unsigned kEveryFeature =
    ((1 << sizeof(kFeatureNames) / sizeof(kFeatureNames[0])) - 1) & ~kFp8Matmul;

}  // namespace fmha
