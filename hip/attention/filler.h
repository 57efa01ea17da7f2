// What a loader reads in place of a slot that must not be read: a row of zeros, or a row in which each word
// holds a NaN, whatever type it is read as.
#pragma once

#include "arch/kernel_traits.h"
#include "core/limits.h"

namespace fmha {

constexpr int kFillerRowBytes = 2 * kMaxHeadSize;
constexpr uint32_t kNanInAnyType = 0x7FFF7F80;

struct alignas(128) FillerRows {
  uint32_t zeros[kFillerRowBytes / 4] = {}, nans[kFillerRowBytes / 4] = {};

  FMHA_INLINE constexpr FillerRows() {
    for (uint32_t& word : nans) word = kNanInAnyType;
  }
};

FMHA_DEVICE GlobalAddress row_of_zeros() { return isa::address_of_constant<FillerRows>(); }
FMHA_DEVICE GlobalAddress row_of_nans() { return row_of_zeros() + kFillerRowBytes; }

}  // namespace fmha
