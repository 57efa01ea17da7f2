// The bytes that a strided tensor occupies. Views may interleave without sharing a byte, as the K and V
// halves of a pool do, so comparing their first and last addresses is not enough.
#pragma once

#include <cstdint>

namespace fmha {

class Footprint {
 public:
  // One run of adjacent bytes.
  Footprint(const void* first, int64_t bytes);

  // Adds a dimension. `stride` is in bytes, and not negative.
  Footprint& repeat(int64_t count, int64_t stride);

  // Both are exact, but for strides so tangled that a short search cannot tell: then they say yes.
  bool overlaps(const Footprint& other) const;
  bool overlaps_itself() const;

 private:
  struct Dimension {
    int64_t stride, last_index;
  };

  static constexpr int kMaxDimensions = 12;  // of two tensors of rank 5, each with its run

  int64_t last_offset(int first_dimension) const;
  bool holds(int64_t offset, int first_dimension, int& steps_left) const;

  int64_t first_address_;
  bool empty_ = false;
  int rank_ = 0;
  Dimension dimensions_[kMaxDimensions];  // the longest stride first
};

}  // namespace fmha
