// Device memory is host memory that only the device may touch: on the host, any access faults.
#pragma once

#include <cstddef>

namespace stand_in {

constexpr size_t kDeviceBytes = size_t{80} << 30;

struct Allocation {
  char* begin;
  size_t bytes;
  int device;
};

// Addresses without memory. `map` gives some of them to a device, and `release` undoes both.
char* reserve(size_t bytes);
void map(const Allocation& allocation);
void release(void* begin);

size_t free_bytes(int device);

// Null for an address that is no device's.
const Allocation* allocation_at(const void* address);

// While one exists, device memory can be touched.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
};

}  // namespace stand_in
