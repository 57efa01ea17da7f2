// The CUDA driver: what torch asks of its contexts, and the virtual memory calls behind a guard page.
#include <cuda.h>

#include "calls.h"
#include "gpus.h"
#include "memory.h"

using namespace stand_in;
using Status = CUresult;

Status cuInit(unsigned) { return CUDA_SUCCESS; }
Status cuCtxGetCurrent(CUcontext* context) { STAND_IN_CALL(*context = (CUcontext)&gpu(current_device)); }

Status cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  STAND_IN_CALL(*flags = 0; *active = 1);
}

Status cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                     CUmemAllocationGranularity_flags) {
  STAND_IN_CALL(*bytes = 2 << 20);
}

Status cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  STAND_IN_CALL(*address = CUdeviceptr(reserve(bytes)));
}

Status cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                   unsigned long long) {
  STAND_IN_CALL({
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, Error::invalid_value);
    require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, Error::invalid_value);
    *handle = bytes;
  });
}

Status cuMemMap(CUdeviceptr, size_t bytes, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  STAND_IN_CALL(require(bytes == handle, Error::invalid_value));
}

Status cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t count) {
  STAND_IN_CALL({
    require(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, Error::not_supported);
    map({reinterpret_cast<char*>(address), bytes, access->location.id});
  });
}
