// The CUDA runtime, as far as torch and fmha call it. The real one still supplies the errors' texts.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "calls.h"
#include "gpus.h"
#include "memory.h"
#include "streams.h"

using namespace stand_in;
using Status = cudaError_t;

namespace {

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// Memory is never pinned here: the source on a host is read at once, and a host waits for its destination.
void copy(void* destination, const void* source, size_t bytes, Stream& stream) {
  if (allocation_at(source)) {
    stream.enqueue([=] { std::memcpy(destination, source, bytes); });
  } else {
    const std::string staged(static_cast<const char*>(source), bytes);
    stream.enqueue([=] { std::memcpy(destination, staged.data(), bytes); });
  }
  if (!allocation_at(destination)) stream.synchronize();
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
  return Stream::of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
}

}  // namespace

// Devices

Status cudaGetLastError() { return Status(std::exchange(last_error, device_fault)); }
Status cudaPeekAtLastError() { return Status(last_error); }
Status cudaDriverGetVersion(int* version) { STAND_IN_CALL(*version = CUDART_VERSION); }
Status cudaGetDeviceCount(int* count) { STAND_IN_CALL(*count = gpus().size()); }
Status cudaGetDevice(int* device) { STAND_IN_CALL(*device = current_device); }
Status cudaSetDevice(int device) { STAND_IN_CALL(gpu(device); current_device = device); }
Status cudaDeviceSynchronize() { STAND_IN_CALL(Stream::synchronize_device(current_device)); }
Status cudaDeviceCanAccessPeer(int* can, int, int) { STAND_IN_CALL(*can = 0); }

Status cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  STAND_IN_CALL({
    const Gpu& asked = gpu(device);
    *properties = {};
    asked.name.copy(properties->name, sizeof(properties->name) - 1);
    properties->major = asked.major;
    properties->minor = asked.minor;
    properties->multiProcessorCount = asked.multiprocessors;
    properties->sharedMemPerBlockOptin = asked.shared_bytes;
    properties->sharedMemPerMultiprocessor = asked.shared_bytes + 1024;
    properties->totalGlobalMem = kDeviceBytes;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
  });
}

// Memory

Status cudaMalloc(void** pointer, size_t bytes) {
  STAND_IN_CALL({
    require(bytes <= free_bytes(current_device), Error::out_of_memory);
    *pointer = bytes > 0 ? reserve(bytes) : nullptr;
    if (*pointer) map({static_cast<char*>(*pointer), bytes, current_device});
  });
}

Status cudaFree(void* pointer) {
  STAND_IN_CALL({
    Stream::synchronize_device(current_device);
    if (pointer) release(pointer);
  });
}

Status cudaMemGetInfo(size_t* free, size_t* total) {
  STAND_IN_CALL(*free = free_bytes(current_device); *total = kDeviceBytes);
}

Status cudaHostAlloc(void** pointer, size_t bytes, unsigned) { STAND_IN_CALL(*pointer = malloc(bytes)); }
Status cudaFreeHost(void* pointer) { STAND_IN_CALL(free(pointer)); }

Status cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  STAND_IN_CALL({
    const Allocation* allocation = allocation_at(pointer);
    *attributes = {};
    attributes->type = allocation ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    attributes->device = allocation ? allocation->device : cudaInvalidDeviceId;
  });
}

Status cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind,
                       cudaStream_t stream) {
  STAND_IN_CALL(copy(destination, source, bytes, Stream::of(stream)));
}

Status cudaMemcpyPeerAsync(void* destination, int, const void* source, int, size_t bytes,
                           cudaStream_t stream) {
  STAND_IN_CALL(copy(destination, source, bytes, Stream::of(stream)));
}

Status cudaMemsetAsync(void* destination, int byte, size_t bytes, cudaStream_t stream) {
  STAND_IN_CALL(Stream::of(stream).enqueue([=] { std::memset(destination, byte, bytes); }));
}

// Streams

Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  STAND_IN_CALL(*least = 0; *greatest = -1);
}

Status cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  STAND_IN_CALL({
    require(flags == cudaStreamNonBlocking, Error::not_supported);
    *stream = reinterpret_cast<cudaStream_t>(&Stream::create(current_device));
  });
}

Status cudaStreamSynchronize(cudaStream_t stream) { STAND_IN_CALL(Stream::of(stream).synchronize()); }

Status cudaStreamQuery(cudaStream_t stream) {
  STAND_IN_CALL(require(Stream::of(stream).has_reached(Stream::of(stream).end()), Error::not_ready));
}

Status cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  STAND_IN_CALL(Stream::of(stream).enqueue([recorded = event_of(event)] { recorded.synchronize(); }));
}

// Events

Status cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  STAND_IN_CALL(*event = reinterpret_cast<cudaEvent_t>(new Event));
}

Status cudaEventDestroy(cudaEvent_t event) { STAND_IN_CALL(delete &event_of(event)); }
Status cudaEventSynchronize(cudaEvent_t event) { STAND_IN_CALL(event_of(event).synchronize()); }
Status cudaEventQuery(cudaEvent_t event) {
  STAND_IN_CALL(require(event_of(event).has_happened(), Error::not_ready));
}

Status cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  STAND_IN_CALL(event_of(event).record(Stream::of(stream)));
}

Status cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

Status cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  STAND_IN_CALL({
    require(event_of(start).time && event_of(end).time, Error::invalid_handle);
    require(event_of(start).has_happened() && event_of(end).has_happened(), Error::not_ready);
    *milliseconds =
        std::chrono::duration<float, std::milli>(*event_of(end).time - *event_of(start).time).count();
  });
}

// Graphs

Status cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  static thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  STAND_IN_CALL(std::swap(*mode, current));
}

Status cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  STAND_IN_CALL(*status = capture_status(stream));
}

Status cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                size_t* dependencies) {
  STAND_IN_CALL({
    *status = capture_status(stream);
    if (id) *id = Stream::of(stream).capture_id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(Stream::of(stream).capture.get());
    if (dependencies) *dependencies = 0;
  });
}

Status cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static uint64_t captures = 0;
  STAND_IN_CALL({
    require(stream, Error::capture_unsupported);
    Stream::of(stream).capture = std::make_unique<Graph>();
    Stream::of(stream).capture_id = ++captures;
  });
}

Status cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  STAND_IN_CALL(*graph = reinterpret_cast<cudaGraph_t>(Stream::of(stream).capture.release()));
}

Status cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  STAND_IN_CALL(require(!nodes, Error::not_supported); *count = reinterpret_cast<Graph*>(graph)->size());
}

Status cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
  STAND_IN_CALL(*instance = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph))));
}

Status cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  STAND_IN_CALL(
      for (const Work& work : *reinterpret_cast<Graph*>(instance)) Stream::of(stream).enqueue(work));
}

Status cudaGraphDestroy(cudaGraph_t graph) { STAND_IN_CALL(delete reinterpret_cast<Graph*>(graph)); }
Status cudaGraphExecDestroy(cudaGraphExec_t instance) {
  STAND_IN_CALL(delete reinterpret_cast<Graph*>(instance));
}
