#include "launch.h"

#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "host/call_plan.h"
#include "host/dispatch.h"
#include "kernels/combine.h"
#include "kernels/plan.h"
#include "kernels/rowwise.h"
#include "kernels/select/select_keys.h"

namespace fmha {
namespace {

// A function, since instances add themselves while other files' statics are still being made.
std::map<std::string_view, AttentionLauncher>& launchers() {
  static std::map<std::string_view, AttentionLauncher> by_name;
  return by_name;
}

AttentionLauncher launcher_of(const KernelInfo& kernel) {
  const auto found = launchers().find(kernel.name);
  if (found != launchers().end()) return found->second;
  throw std::runtime_error(std::string("fmha: the call needs the kernel ") + kernel.name +
                           ", which FMHA_KERNELS has left out of this build");
}

}  // namespace

bool add_launcher(const char* kernel_name, AttentionLauncher launcher) {
  return launchers().emplace(kernel_name, launcher).second;
}

}  // namespace fmha

namespace fmha::gpu {

Device covered_device(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  auto found = devices.find(index);
  if (found == devices.end())
    found = devices.emplace(index, runtime::query_device<merge_states>(index)).first;
  if (!found->second.target) {
    throw std::runtime_error(explain_uncovered(found->second, FMHA_BUILT_TARGETS, runtime::kTargetsVariable));
  }
  return found->second;
}

std::string describe(const Device& device) {
  return std::string(info_of(*device.target).description) +
         (device.uses_wgmma() ? " and the wgmma kernels" : "") + " on " + device.name;
}

bool is_capturing(Stream stream) { return runtime::is_capturing(stream); }

void launch(const PrefillParams& params, const Device& device, Stream stream, const Allocate& allocate) {
  const CallPlan plan = plan_call(params, device);
  const int64_t records_bytes = (params.batch.requests + 1) * kScheduleRecordBytes;
  int64_t partials_bytes = 0, bytes = 0;
  for (size_t i = 0; i < plan.attention.size(); ++i) {
    partials_bytes += plan.attention[i].partials_bytes;
    bytes += plan.attention[i].partials_bytes + (plan.needs_records(i) ? records_bytes : 0);
  }

  // One allocation holds the partial results and then, since they need less alignment, the records.
  char* partials = bytes > 0 ? static_cast<char*>(allocate(bytes)) : nullptr;
  char* records = partials + partials_bytes;
  CallArguments call{params, {}, uint32_t(plan.attention.size())};
  AttentionLauncher launch_attention[kMaxSchedules];
  for (uint32_t i = 0; i < call.schedule_count; ++i) {
    const KernelPlan& each = plan.attention[i];
    launch_attention[i] = launcher_of(*each.kernel);
    Schedule& schedule = call.schedules[i] = each.schedule;
    if (plan.needs_records(i)) schedule.entries = std::exchange(records, records + records_bytes);
    if (schedule.partial_tiles > 0)
      schedule.partials = std::exchange(partials, partials + each.partials_bytes);
  }

  if (plan.launches_planner) launch_blocks<plan_work>(planner_blocks(call), call, stream);
  for (uint32_t i = 0; i < call.schedule_count; ++i) {
    const uint32_t blocks = plan.attention[i].blocks;
    const bool plans = i == 0 && !plan.launches_planner;
    launch_attention[i](blocks + (plans ? planner_blocks(call) : 0),
                        {call, call.schedules[i], plans ? blocks : 0}, stream);
  }
  launch_blocks<combine_splits>(plan.combine_blocks, call, stream);
}

void launch_append(const WriteParams& params, Stream stream) {
  launch_blocks<append_kv>(append_kv::blocks(params.rows, params.cache.heads), params, stream);
}

void launch_quantize(const WriteParams& params, Stream stream) {
  launch_blocks<quantize_kv>(quantize_kv::blocks(params.rows, params.cache.heads), params, stream);
}

void launch(const SelectParams& params, const Device& device, Stream stream, const Allocate& allocate) {
  SelectLaunch plan = plan_select(params, detail::longest_request(params.attention), device.compute_units);
  plan.lists = allocate(plan.scratch_bytes());
  launch_blocks<select_keys>(plan.blocks, plan, stream);
  launch_blocks<merge_selections>(plan.merge_blocks(), plan, stream);
}

void launch(const MergeParams& params, Stream stream) {
  launch_blocks<merge_states>(merge_states::blocks(params.rows, params.heads), params, stream);
}

}  // namespace fmha::gpu
