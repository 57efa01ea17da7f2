#include "footprint.h"

#include <numeric>

#include "core/basics.h"

namespace fmha {

constexpr int kMaxSearchSteps = 1 << 16;

Footprint::Footprint(const void* first, int64_t bytes) : first_address_(reinterpret_cast<intptr_t>(first)) {
  repeat(bytes, 1);
}

Footprint& Footprint::repeat(int64_t count, int64_t stride) {
  empty_ |= count == 0;
  if (count <= 1) return *this;
  int place = rank_++;
  for (; place > 0 && dimensions_[place - 1].stride < stride; --place)
    dimensions_[place] = dimensions_[place - 1];
  dimensions_[place] = {stride, count - 1};
  return *this;
}

int64_t Footprint::last_offset(int first_dimension) const {
  int64_t offset = 0;
  for (int i = first_dimension; i < rank_; ++i) offset += dimensions_[i].stride * dimensions_[i].last_index;
  return offset;
}

// Whether some choice of indices, from that dimension on, leads to `offset`.
bool Footprint::holds(int64_t offset, int first_dimension, int& steps_left) const {
  if (offset < 0 || offset > last_offset(first_dimension)) return false;
  if (offset == 0 || --steps_left < 0) return true;

  // The longer strides move in multiples of their common divisor, so the others must make up the remainder.
  int64_t divisor = 0;
  for (int i = first_dimension; i < rank_; ++i) {
    divisor = std::gcd(divisor, dimensions_[i].stride);
    if (offset % divisor > last_offset(i + 1)) return false;
  }

  const auto [stride, last_index] = dimensions_[first_dimension];
  const int64_t lowest = ceil_div(larger<int64_t>(offset - last_offset(first_dimension + 1), 0), stride);
  for (int64_t index = lowest; index <= smaller(offset / stride, last_index); ++index) {
    if (holds(offset - index * stride, first_dimension + 1, steps_left)) return true;
  }
  return false;
}

// A shared byte is reached forwards from our first and backwards from the other's last. So the two
// tensors' dimensions, taken together, span the distance between those.
bool Footprint::overlaps(const Footprint& other) const {
  if (empty_ || other.empty_) return false;
  const int64_t distance = other.first_address_ + other.last_offset(0) - first_address_;
  if (distance < 0 || other.first_address_ > first_address_ + last_offset(0)) return false;
  Footprint both = *this;
  for (int i = 0; i < other.rank_; ++i)
    both.repeat(other.dimensions_[i].last_index + 1, other.dimensions_[i].stride);
  int steps_left = kMaxSearchSteps;
  return both.holds(distance, 0, steps_left);
}

// Two elements that collide differ first in some dimension, and one of them may be moved to its index 0.
bool Footprint::overlaps_itself() const {
  Footprint inner(nullptr, 1);
  for (int i = rank_ - 1; i >= 0 && !empty_; --i) {
    const auto [stride, last_index] = dimensions_[i];
    Footprint later = inner;
    later.first_address_ = stride;
    if (inner.overlaps(later.repeat(last_index, stride))) return true;
    inner.repeat(last_index + 1, stride);
  }
  return false;
}

}  // namespace fmha
