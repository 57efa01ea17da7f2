// Attention over K and V that are not paged, straight from torch's [B, heads, tokens, size]. It serves
// callers that cannot afford to make index tensors and views for batch_prefill.
#pragma once

#include "argument.h"

namespace fmha::cpu {

// As scaled_dot_product_attention takes them.
struct DenseArguments {
  Tensor q, k, v;
  bool causal;  // aligned top left
  OptionalTensor mask;
  std::optional<double> scale;
};

// A tensor's strides in bytes, which are 0 along a size of 1.
struct Strided {
  char* data;
  int64_t request, head, token, last;
};

class DenseCall {
 public:
  explicit DenseCall(const DenseArguments& arguments);

  // Whether the kernel takes the arguments. If not, the sizes below may be meaningless.
  bool is_supported;
  int64_t requests, heads, kv_heads, rows, keys, size;
  DType type;

  // `out` has q's sizes. `lse` is contiguous [B, tokens, heads], or null.
  void run(Strided out, float* lse) const;

 private:
  bool read_sizes();
  bool takes(const Argument& mask) const;
  void attend(int64_t first, int64_t count, int64_t folded, Strided out, HeadsView lse) const;

  const DenseArguments& arguments_;
  const Argument q_, k_, v_;
  std::optional<Argument> mask_;
};

// As if the tensor had four dimensions.
Strided strides_of(const Argument& tensor);

}  // namespace fmha::cpu
