#include "memory.h"

#include <sys/mman.h>

#include <map>

#include "calls.h"

namespace stand_in {
namespace {

auto& allocations = *new std::map<const void*, Allocation, std::greater<>>;
int accessors = 0;

void protect(const Allocation& allocation) {
  mprotect(allocation.begin, allocation.bytes, accessors > 0 ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void protect_all() {
  for (const auto& [begin, allocation] : allocations) protect(allocation);
}

}  // namespace

DeviceAccess::DeviceAccess() {
  if (++accessors == 1) protect_all();
}

DeviceAccess::~DeviceAccess() {
  if (--accessors == 0) protect_all();
}

// For good, so that the host can compute in place of torch's kernels.
extern "C" void stand_in_open_device_memory() { new DeviceAccess; }

char* reserve(size_t bytes) {
  void* begin = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(begin != MAP_FAILED, Error::out_of_memory);
  return static_cast<char*>(begin);
}

void map(const Allocation& allocation) { protect(allocations[allocation.begin] = allocation); }

void release(void* begin) {
  const auto found = allocations.find(begin);
  require(found != allocations.end(), Error::invalid_value);
  munmap(begin, found->second.bytes);
  allocations.erase(found);
}

size_t free_bytes(int device) {
  size_t bytes = kDeviceBytes;
  for (const auto& [begin, allocation] : allocations)
    bytes -= allocation.device == device ? allocation.bytes : 0;
  return bytes;
}

const Allocation* allocation_at(const void* address) {
  const auto found = allocations.lower_bound(address);
  if (found == allocations.end()) return nullptr;
  const Allocation& allocation = found->second;
  return address < allocation.begin + allocation.bytes ? &allocation : nullptr;
}

}  // namespace stand_in
