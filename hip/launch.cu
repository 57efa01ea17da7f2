#include "launch.h"

#include <map>
#include <mutex>

#include "pipeline/call_plan.h"
#include "pipeline/combine.h"
#include "pipeline/companions.h"
#include "pipeline/dispatch.h"
#include "pipeline/plan.h"

namespace fmha::gpu {
namespace {

// For the kernels that have the same shape on every target.
template <class Kernel>
void launch_kernel(uint32_t blocks, const typename Kernel::Arguments& arguments, Stream stream) {
  launch_blocks<Kernel>(blocks, Kernel::kThreads, Kernel::kSharedBytes, arguments, stream);
}

template <DType kType>
void launch_bucket(int bucket, const AttentionLaunch& launch) {
  if (bucket == 64) return launch_attention<kType, 64>(launch);
  if (bucket == 128) return launch_attention<kType, 128>(launch);
  launch_attention<kType, 256>(launch);
}

}  // namespace

Device covered_device(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  auto found = devices.find(index);
  if (found == devices.end()) found = devices.emplace(index, isa::query_device<MergeKernel>(index)).first;
  if (!found->second.target) {
    throw std::runtime_error(explain_uncovered(found->second, FMHA_BUILT_TARGETS, isa::kTargetsVariable));
  }
  return found->second;
}

std::string describe(const Device& device) {
  constexpr const char* kKernels[] = {"the gfx942 kernels (MFMA 32x32x8)",
                                      "the gfx950 kernels (MFMA 32x32x16)", "the mma.sync kernels",
                                      "the mma.sync kernels"};
  return std::string(kKernels[int(*device.target)]) + (device.uses_wgmma ? " and the wgmma kernel" : "") +
         " on " + device.name;
}

bool is_capturing(Stream stream) { return isa::is_capturing(stream); }

void launch(const PrefillParams& params, const Device& device, Stream stream, const Allocate& allocate) {
  const CallPlan plan = plan_call(params, device);
  const auto with_memory = [&](const TilePlan& tiles) {
    Schedule schedule = tiles.schedule;
    schedule.entries = allocate((params.batch.requests + 1) * kScheduleRecordBytes);
    if (schedule.slots > 0) schedule.partials = allocate(tiles.partials_bytes);
    return schedule;
  };
  const CallArguments call{params, with_memory(plan.small), with_memory(plan.large), allocate(kFillerBytes)};
  const auto launch_tiles = [&](const TilePlan& tiles, const Schedule& schedule) {
    const AttentionLaunch launch{
        *device.target, tiles.kind, tiles.blocks, {params, schedule, call.filler}, stream};
    (params.out.type == DType::f16 ? launch_bucket<DType::f16> : launch_bucket<DType::bf16>)(plan.bucket,
                                                                                             launch);
  };

  launch_kernel<PlanKernel>(PlanKernel::kScheduleBlocks + PlanKernel::padding_blocks(params), call, stream);
  launch_tiles(plan.large, call.large);
  launch_tiles(plan.small, call.small);
  launch_kernel<CombineKernel>((call.small.slots + call.large.slots) * params.cache.heads, call, stream);
}

void launch(const AppendParams& params, Stream stream) {
  launch_kernel<AppendKernel>(AppendKernel::blocks(params.rows, params.cache.heads), params, stream);
}

void launch(const MergeParams& params, Stream stream) {
  launch_kernel<MergeKernel>(MergeKernel::blocks(params.rows, params.heads), params, stream);
}

}  // namespace fmha::gpu
