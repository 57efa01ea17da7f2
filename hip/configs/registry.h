// Every attention kernel, in order of preference. Selection, the instances, the emulator's build, the test
// of each kernel and the report all come from this list; Python reads it through registry.py.
#pragma once

#include <array>
#include <utility>

// clang-format off
#include "configs/gfx942.h"
#include "configs/gfx950.h"
#include "configs/sm_90a.h"
#include "configs/sm_80.h"
// clang-format on

namespace fmha {

// What the host needs of a config.
struct KernelInfo {
  const char* name;
  Target architecture;
  bool uses_wgmma;
  DType output_type;
  unsigned query_dtypes, cache_dtypes;  // a bit for each
  int head_dim, head_dim_v, min_head_dim;
  uint32_t min_rows, max_rows;
  unsigned features, required_features;
  int block_m, block_n, blocks_per_sm, smem_bytes;
  bool persistent;
  int most_planned_requests;  // 0 if it cannot plan a call
};

template <class Shape>
constexpr KernelInfo kernel_info() {
  return {Shape::kName,
          Shape::Arch::kTarget,
          Shape::kUsesWgmma,
          Shape::kType,
          Shape::QueryFormat::kDTypes,
          Shape::CacheFormat::kDTypes,
          Shape::kHeadDim,
          Shape::kHeadDimV,
          Shape::kMinHeadDim,
          Shape::kMinRows,
          Shape::kMaxRows,
          Shape::kFeatures,
          Shape::kRequiredFeatures,
          Shape::kBlockM,
          Shape::kBlockN * Shape::kWarpsN,
          Shape::kBlocksPerSm,
          Shape::kSmemBytes,
          Shape::kPersistent,
          Shape::kPlansCall ? Shape::kMostPlannedRequests : 0};
}

template <int kIndex>
using RegisteredShape = KernelShape<typename RegistryEntry<kIndex>::Type>;
using RegistryIndices = std::make_integer_sequence<int, __COUNTER__ - kFirstEntryCounter>;

template <int... kIndices>
constexpr std::array<KernelInfo, sizeof...(kIndices)> kernel_infos(std::integer_sequence<int, kIndices...>) {
  return {kernel_info<RegisteredShape<kIndices>>()...};
}

inline constexpr auto kRegistry = kernel_infos(RegistryIndices());

}  // namespace fmha
