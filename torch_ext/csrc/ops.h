// The ops over any back end: check, allocate, run. A `Backend` has these static members:
//
//   kDevice                         whose rules the checks apply
//   empty(like, sizes, type)        allocates a result
//   wants_validation(tensor)        whether to look at index values on the host first
//   prefill(params, q, out)         and append(params, k), quantize(params, x), select(params, q),
//   merge(params, outs) explain(params, q)              the names of the kernels that `prefill` would launch
//   describe(tensor)                which kernels that tensor's device gets
#pragma once

#include "explain.h"
#include "floating_point_mode.h"
#include "interrupts.h"
#include "overlaps.h"
#include "schema.h"
#include "tensors.h"
#include "validate.h"

namespace fmha {

template <class Backend>
class Ops {
 public:
  static void implement(Library& library) {
    implement_with_twin<batch_prefill<take_prefill_arguments>>(library, "batch_prefill");
    library.impl(kCommonPrefill, boxed<batch_prefill<take_common_arguments>>);
    implement_with_twin<batch_prefill_out>(library, "batch_prefill_out");
    library.impl("validate", boxed<validate>);
    library.impl("explain", boxed<explain>);
    implement_with_twin<append_kv>(library, "append_kv");
    implement_with_twin<quantize_kv>(library, "quantize_kv");
    implement_with_twin<select_keys>(library, "select_keys");
    implement_with_twin<merge_states>(library, "merge_states");
    library.impl("describe_backend", TORCH_BOX(&Backend::describe));
  }

 private:
  template <void (*kOp)(StableIValue*)>
  static void boxed(StableIValue* stack, uint64_t, uint64_t) {
    const DefaultFloatingPointMode mode;
    kOp(stack);
  }

  template <void (*kOp)(StableIValue*)>
  static void implement_with_twin(Library& library, const std::string& name) {
    for (const std::string& op : {name, no_grad_twin(name)}) library.impl(op.c_str(), boxed<kOp>);
  }

  static void run_prefill(const PrefillArguments& arguments, const Tensor& out, const PrefillParams& params) {
    run_interruptibly([&] {
      if (Backend::wants_validation(arguments.q)) validate_on_host(arguments, params);
      if (params.batch.rows > 0) Backend::prefill(params, arguments.q, out);
    });
  }

  static void return_results(StableIValue* stack, const Tensor& out, const Tensor& lse) {
    stack[0] = torch::stable::detail::from(out);
    stack[1] = torch::stable::detail::from(lse);
  }

  template <auto kTakeArguments>
  static void batch_prefill(StableIValue* stack) {
    const PrefillArguments arguments = kTakeArguments(stack, stack + 5);
    PrefillParams params = check_prefill(arguments, Backend::kDevice);
    const int64_t rows = params.batch.rows, heads = params.heads;
    const Tensor out =
        Backend::empty(arguments.q, {rows, heads, params.out.channels}, scalar_type_of(params.out.type));
    const Tensor lse = Backend::empty(arguments.q, {heads, rows}, ScalarType::Float);
    check_prefill_results(arguments, out, lse, params);
    run_prefill(arguments, out, params);
    return_results(stack, out, lse);
  }

  static void batch_prefill_out(StableIValue* stack) {
    const PrefillArguments arguments = take_prefill_arguments(stack, stack + 7);
    const auto out = take<Tensor>(stack[5]);
    const auto lse = take<OptionalTensor>(stack[6]);
    PrefillParams params = check_prefill(arguments, Backend::kDevice);
    check_prefill_results(arguments, out, lse, params);
    check_overlaps(arguments, out, lse, params);
    run_prefill(arguments, out, params);
  }

  static void validate(StableIValue* stack) {
    const PrefillArguments arguments = take_prefill_arguments(stack, stack + 5);
    run_interruptibly([&] { validate_on_host(arguments, check_prefill(arguments, Backend::kDevice)); });
  }

  // An empty target is the device of the tensors.
  static void explain(StableIValue* stack) {
    const PrefillArguments arguments = take_prefill_arguments(stack, stack + 6);
    const auto target = take<std::string>(stack[5]);
    const std::optional<Device> device =
        target.empty() ? std::nullopt : std::optional(device_of_target(target));
    const PrefillParams params = check_prefill(arguments, device ? DeviceKind::gpu : Backend::kDevice);
    std::string names;
    if (params.batch.rows > 0)
      names = device ? kernel_names(params, *device) : Backend::explain(params, arguments.q);
    stack[0] = torch::stable::detail::from(names);
  }

  static void append_kv(StableIValue* stack) {
    const AppendArguments arguments = take_append_arguments(stack);
    const WriteParams params = check_append(arguments, Backend::kDevice);
    check_overlaps(arguments, params, Backend::kDevice);
    if (Backend::wants_validation(arguments.k)) validate_slots_on_host(arguments.slots, params.cache);
    if (params.rows > 0) run_interruptibly([&] { Backend::append(params, arguments.k); });
  }

  static void quantize_kv(StableIValue* stack) {
    const QuantizeArguments arguments = take_quantize_arguments(stack);
    const WriteParams params = check_quantize(arguments, Backend::kDevice);
    check_overlaps(arguments);
    if (Backend::wants_validation(arguments.x)) validate_slots_on_host(arguments.slots, params.cache);
    if (params.rows > 0) run_interruptibly([&] { Backend::quantize(params, arguments.x); });
  }

  static void select_keys(StableIValue* stack) {
    const SelectArguments arguments = take_select_arguments(stack);
    const Tensor& q = arguments.attention.q;
    SelectParams params = check_select(arguments, Backend::kDevice);
    const int64_t rows = params.attention.batch.rows;
    const Tensor out = Backend::empty(q, {rows, params.top_k}, ScalarType::Int);
    params.out = out.data_ptr();
    run_interruptibly([&] {
      if (Backend::wants_validation(q)) validate_on_host(arguments, params);
      if (rows > 0) Backend::select(params, q);
    });
    stack[0] = torch::stable::detail::from(out);
  }

  static void merge_states(StableIValue* stack) {
    const auto outs = take<Tensor>(stack[0]), lses = take<Tensor>(stack[1]);
    MergeParams params = check_merge(outs, lses);
    const Tensor out =
        Backend::empty(outs, {params.rows, params.heads, params.outs.channels}, outs.scalar_type());
    const Tensor lse = Backend::empty(outs, {params.heads, params.rows}, ScalarType::Float);
    params.out = Argument("out", out).as_rows(params.outs.type);
    params.lse = Argument("lse", lse).as_lse();
    if (params.rows > 0) run_interruptibly([&] { Backend::merge(params, outs); });
    return_results(stack, out, lse);
  }
};

}  // namespace fmha
