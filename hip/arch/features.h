// What a call may need of a kernel beyond causal or sliding-window attention over a 16-bit cache.
#pragma once

namespace fmha {

// One bit each.
enum Feature : unsigned {
  kFp8 = 1 << 0,  // the cache, and perhaps q
  kVectorizedCache = 1 << 1,
  kSlotDescales = 1 << 2,  // per page or per token
  kSoftCap = 1 << 3,
  kAlibi = 1 << 4,
  kCustomMask = 1 << 5,
};

constexpr const char* kFeatureNames[] = {"fp8",   "vectorized_cache", "slot_descales", "soft_cap",
                                         "alibi", "custom_mask"};
constexpr unsigned kEveryFeature = (1 << sizeof(kFeatureNames) / sizeof(kFeatureNames[0])) - 1;

enum class KeySource { consecutive, listed };

}  // namespace fmha
