// Prints the work items that the host's plan and the planner's allocator make of batches of like decodes.
#include <cstdio>
#include <cstdlib>

#include "host/call_plan.h"

using namespace fmha;

// Arguments: target, compute units, KV heads, keys, by how much lengths may fall short of that, FP8 or not,
// and an SM's KiB of shared memory.
int main(int, char** argv) {
  const Device device{"", "", Target(atoi(argv[1])), atoi(argv[2]), atoi(argv[7]) * 1024};
  const int heads = atoi(argv[3]), keys = atoi(argv[4]), spread = atoi(argv[5]);
  for (int requests = 1; requests <= 256; ++requests) {
    PrefillParams params{};
    params.q = params.out = {nullptr, 0, 0, 128, DType::bf16};
    params.cache.k = params.cache.v = {nullptr, 0, 0, 0, 0, 0, 0, 128, DType::bf16};
    if (atoi(argv[6])) {
      params.cache.k.type = params.cache.v.type = info_of(*device.target).native_fp8;
      params.max_seqlen_k_hint = keys;
    }
    params.cache.page_size = Divisor(16);
    params.cache.heads = heads;
    params.group = Divisor(4);
    params.batch.requests = params.batch.rows = requests;
    params.batch.table_entries = 8192;  // a server's table is as wide as its longest context
    params.max_seqlen_q_hint = 1;
    const KernelPlan plan = plan_call(params, device).attention.at(0);

    std::vector<uint32_t> lengths;
    uint64_t work = 0;
    for (int i = 0; i < requests; ++i) work += lengths.emplace_back(keys - rand() % (spread + 1));
    SplitAllocator allocator(plan.schedule, 0, work);
    std::printf("%u %u %ld", plan.blocks, plan.schedule.partial_tiles, long(plan.partials_bytes));
    for (uint32_t length : lengths) std::printf(" %u", allocator.splits_of_next({1, length}));
    std::printf("\n");
  }
}
