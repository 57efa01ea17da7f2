// Prints, as JSON, NVIDIA's own description of the layouts that the kernels use.
#include <cstdio>
#include <cute/tensor.hpp>  // which brings the atoms, in the order that they need

#include "arch/nvidia/wgmma_descriptor.h"

using namespace cute;

template <class Entry>
void print_table(const char* name, int rows, int columns, Entry entry) {
  std::printf("\n{\"%s\": [", name);
  for (int i = 0; i < rows * columns; ++i)
    std::printf("%s%ld", i ? "," : "", long(entry(i / columns, i % columns)));
  std::printf("]}\n");
}

template <class Layout>
void print_thread_layout(const char* name) {
  print_table(name, size<0>(Layout{}), size<1>(Layout{}),
              [](int thread, int value) { return Layout{}(thread, value); });
}

int main() {
  using Mma = MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>;
  print_thread_layout<Mma::ALayout>("mma_a");
  print_thread_layout<Mma::BLayout>("mma_b");
  print_thread_layout<Mma::CLayout>("mma_result");
  print_thread_layout<GMMA::ALayout_64x16>("wgmma_a");
  print_thread_layout<GMMA::CLayout_64x128>("wgmma_result");

  using Load = Copy_Traits<SM75_U16x8_LDSM_T>;  // in bits
  print_table("ldmatrix_source", 32, 8, [](int lane, int i) { return Load::SrcLayout{}(lane, 16 * i); });
  print_table("ldmatrix_result", 32, 8, [](int lane, int i) { return Load::DstLayout{}(lane, 16 * i); });

  using Store = Copy_Traits<SM90_U32x4_STSM_N>;
  print_table("stmatrix_held", 32, 8, [](int lane, int i) { return Store::SrcLayout{}(lane, 16 * i); });
  print_table("stmatrix_target", 32, 8, [](int lane, int i) { return Store::DstLayout{}(lane, 16 * i); });

  // 64 keys of 128 channels. K is indexed (key, channel), and V (channel, key).
  alignas(1024) static half_t memory[64 * 128];
  const auto k = make_tensor(make_smem_ptr(memory),
                             tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_64, _128>{}));
  const auto v = make_tensor(make_smem_ptr(memory), tile_to_shape(GMMA::Layout_MN_SW128_Atom<half_t>{},
                                                                  Shape<_128, _64>{}, Step<_2, _1>{}));
  print_table("k_tile", 64, 128, [&](int key, int channel) { return &k(key, channel) - memory; });
  print_table("v_tile", 64, 128, [&](int key, int channel) { return &v(channel, key) - memory; });

  // On a host CuTe takes every shared address for 0, and prints a complaint.
  const uint64_t descriptors[2][2] = {
      {GMMA::make_gmma_desc<GMMA::Major::K>(local_tile(k, Shape<_64, _16>{}, make_coord(0, 0))),
       fmha::wgmma_descriptor(0)},
      {GMMA::make_gmma_desc<GMMA::Major::MN>(local_tile(v, Shape<_128, _16>{}, make_coord(0, 0))),
       fmha::wgmma_descriptor(0, 64 * 128)}};
  print_table("descriptors", 2, 2, [&](int operand, int whose) { return descriptors[operand][whose]; });
}
