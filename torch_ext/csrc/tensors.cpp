#include "tensors.h"

#include "error.h"

// Null before torch 2.13, which logs the message instead.
extern "C" __attribute__((weak, visibility("default"))) const char*
torch_exception_get_what_without_backtrace();

namespace fmha {
namespace {

// The stable ABI turns torch's exceptions into a bare status.
std::string cause_of_failure() {
  if (!torch_exception_get_what_without_backtrace)
    return "its log has the cause, such as being out of memory";
  const std::string message = torch_exception_get_what_without_backtrace();
  return message.substr(0, message.find('\n'));
}

Tensor empty(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides, ScalarType type,
             int32_t device_type, int32_t device_index) {
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle = nullptr;
  const auto error = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device_type,
                                              device_index, &handle);
  FMHA_REQUIRE(error == AOTI_TORCH_SUCCESS, "torch could not allocate a tensor of ", sizes[0] * strides[0],
               " elements: ", cause_of_failure());
  return Tensor(handle);
}

Tensor empty(const std::vector<int64_t>& sizes, ScalarType type, int32_t device_type, int32_t device_index) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 1;)
    strides[dim - 1] = strides[dim] * larger<int64_t>(sizes[dim], 1);
  return empty(sizes, strides, type, device_type, device_index);
}

}  // namespace

Tensor empty_on_host(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides,
                     ScalarType type) {
  return empty(sizes, strides, type, aoti_torch_device_type_cpu(), 0);
}

Tensor empty_like(const Tensor& tensor) {
  using torch::stable::detail::from;
  const StableIValue none = from(std::nullopt);
  StableIValue stack[] = {from(tensor), none, none, none, none, none};
  call_op("aten::empty_like", stack);
  return torch::stable::detail::to<Tensor>(stack[0]);
}

void call_op(const char* name, StableIValue* stack) {
  FMHA_REQUIRE(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION) == AOTI_TORCH_SUCCESS, name,
               " failed: ", cause_of_failure());
}

Tensor empty_on_device_of(const Tensor& other, const std::vector<int64_t>& sizes, ScalarType type) {
  if (other.is_cpu()) return empty(sizes, type, aoti_torch_device_type_cpu(), 0);
  return empty(sizes, type, aoti_torch_device_type_cuda(), other.get_device_index());
}

void copy_into(const Tensor& destination, const Tensor& source) {
  const auto error = aoti_torch_copy_(destination.get(), source.get(), /*non_blocking=*/0);
  FMHA_REQUIRE(error == AOTI_TORCH_SUCCESS, "torch could not copy a tensor: ", cause_of_failure());
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const Tensor copy = empty(sizes_of(tensor), tensor.scalar_type(), aoti_torch_device_type_cpu(), 0);
  copy_into(copy, tensor);
  return copy;
}

}  // namespace fmha
