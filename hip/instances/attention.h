#pragma once

#include "pipeline/attention_kernel.h"
#include "pipeline/dispatch.h"

namespace fmha {

template <DType kType, int kBucket, TileKind kKind>
void launch_if_kind(const AttentionLaunch& launch) {
  if (launch.kind != kKind) return;
  const TileShape shape = tile_shape(launch.target, kBucket, kKind);
  launch_blocks<AttentionKernel<kType, kBucket, kKind>>(
      launch.blocks, shape.threads(), shape.shared_bytes(kBucket), launch.arguments, launch.stream);
}

template <DType kType, int kBucket>
void launch_attention(const AttentionLaunch& launch) {
  if constexpr (has_large_tile(kBucket)) launch_if_kind<kType, kBucket, TileKind::large>(launch);
  launch_if_kind<kType, kBucket, TileKind::small>(launch);
  launch_if_kind<kType, kBucket, TileKind::general>(launch);
#if defined(FMHA_ISA_NVIDIA)
  launch_if_kind<kType, kBucket, TileKind::wgmma>(launch);
#endif
}

}  // namespace fmha
