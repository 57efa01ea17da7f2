// The CPU's stand-in for torch's kernel of scaled_dot_product_attention, and transformers' decoding step.
// What they replace takes 10 microseconds for a small call, so neither can be Python.
#include <algorithm>
#include <utility>

#include "cpu/dense_call.h"
#include "cpu/instruction_sets.h"
#include "schema.h"
#include "tensors.h"

namespace fmha::cpu {
namespace {

using torch::stable::detail::from;

// docs/sdpa.md has the measurements behind these rules.
bool is_faster_than_torch(const DenseCall& call, const DenseArguments& arguments) {
  // Loading a key costs about as much as 16 rows' products. The way to torch's kernel leads through Python,
  // and would cost a small call more than it can lose here.
  if (double(call.requests * call.heads) * (call.rows + 16) * call.keys * call.size < 0x1p22) return true;
  const Kernel* const kernel = instruction_set().kernel;
  if (kernel == &kPortableKernel) return false;
  const bool is_decode = call.rows < 16;
  if (arguments.causal || (is_decode && (call.heads > call.kv_heads || call.type != DType::f32))) return true;
  if (call.type == DType::bf16) return kernel != &kAmxKernel;
  return !arguments.mask && call.rows >= 96 && call.size <= (call.type == DType::f16 ? 128 : 80);
}

// aten's _scaled_dot_product_flash_attention_for_cpu. It leaves raising for a bad call to torch.
void sdpa(StableIValue* stack, uint64_t, uint64_t) {
  const double dropout = take<double>(stack[3]);
  const DenseArguments a{take<Tensor>(stack[0]),         take<Tensor>(stack[1]),
                         take<Tensor>(stack[2]),         take<bool>(stack[4]),
                         take<OptionalTensor>(stack[5]), take<std::optional<double>>(stack[6])};
  const DenseCall call(a);
  if (dropout != 0 || !call.is_supported || !is_faster_than_torch(call, a)) {
    StableIValue own[] = {from(a.q),      from(a.k),    from(a.v),    from(dropout),
                          from(a.causal), from(a.mask), from(a.scale)};
    call_op("fmha::_torch_sdpa", own);
    stack[0] = own[0], stack[1] = own[1];
    return;
  }
  // A compiled graph expects torch's strides.
  const Tensor out = empty_like(a.q);
  const Tensor lse = empty_on_host({call.requests, call.heads, call.rows},
                                   {call.rows * call.heads, 1, call.heads}, ScalarType::Float);
  float* const values = static_cast<float*>(lse.data_ptr());
  call.run(strides_of(Argument("out", out)), values);
  // torch's backward pass needs 0 for a row that sees no key.
  if (a.mask) std::replace(values, values + lse.numel(), -kInfinity, 0.0f);
  stack[0] = from(out), stack[1] = from(lse);
}

void override_sdpa(bool is_on) {
  static Library* registration = nullptr;  // never freed at exit, when the dispatcher may be gone
  delete std::exchange(registration, nullptr);
  if (!is_on) return;
  registration = new Library(Library::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
  registration->impl("_scaled_dot_product_flash_attention_for_cpu", sdpa);
}

// The result is [B, tokens, heads, size]. There is none if the call needs batch_prefill.
OptionalTensor try_dense(Tensor q, Tensor k, Tensor v, OptionalTensor mask, double scale) {
  const DenseArguments arguments{std::move(q), std::move(k), std::move(v), false, std::move(mask), scale};
  const DenseCall call(arguments);
  if (!call.is_supported) return std::nullopt;
  const Tensor out = empty_on_device_of(arguments.q, {call.requests, call.rows, call.heads, call.size},
                                        scalar_type_of(call.type));
  Strided strides = strides_of(Argument("out", out));
  std::swap(strides.head, strides.token);
  call.run(strides, nullptr);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fmha, library) {
  library.def("_override_cpu_sdpa(bool is_on) -> ()");
  library.def("_try_dense(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float scale) -> Tensor?");
}

STABLE_TORCH_LIBRARY_IMPL(fmha, CompositeExplicitAutograd, library) {
  library.impl("_override_cpu_sdpa", TORCH_BOX(&override_sdpa));
}

STABLE_TORCH_LIBRARY_IMPL(fmha, CPU, library) { library.impl("_try_dense", TORCH_BOX(&try_dense)); }

}  // namespace fmha::cpu
