// The indexer's scores of one row, for a key in each thread. All of a block's threads call this together.
//
// Keys are the rows of the MMAs and heads the columns, so a lane adds up most of a key's heads by itself. K
// goes straight from memory to the operands. Q waits in shared memory, 64 heads of 128 channels at a time,
// which for the usual indexer is all of it.
//
// The operands are bf16. A value that has more bits is a sum of terms, each with products of its own.
#pragma once

#include "attention/lanes.h"
#include "attention/scaled_row.h"
#include "core/element_vector.h"
#include "kernels/select/plan.h"

namespace fmha {

class IndexerScores {
  using Atom = Mma16Rows<DType::bf16>;
  static constexpr int kHeads = 64, kChannels = 128, kDepth = 32, kStepKeys = 16;
  static constexpr int kLaneGroups = isa::kWarpLanes / 4, kBlocks = kHeads / kLaneGroups;
  static constexpr int kPitch = 2 * kChannels + isa::kWarpLanes / 2;  // so that a read's lanes differ in bank
  static constexpr int kWeightsOffset = kHeads * kPitch;
  using Products = Atom::Accumulators<kBlocks>;

 public:
  // Enough for the padding of either vendor, since the host does not know which it is compiled for.
  static constexpr int kSmemBytes = kHeads * (2 * kChannels + 32 + 4);
  static_assert(kWeightsOffset + kHeads * 4 <= kSmemBytes);

  FMHA_DEVICE IndexerScores(const SelectParams& params, uint32_t row, int request, SharedAddress smem)
      : params_(params),
        row_(row),
        request_(request),
        smem_(smem),
        lane_(isa::thread_index() % isa::kWarpLanes) {}

  FMHA_DEVICE float of(const KvSlot& slot, bool is_live) {
    const DescaleView& descale = isa::reloaded(params_).attention.cache.k_descale;
    const bool is_readable = slot.is_readable(is_live);
    Key own{slot.page_or_zero(is_live), is_readable ? slot.token() : 0, is_readable, 1.0f, 0};
    if (descale.data && is_readable)
      own.descale = descale.of_slot<GlobalAddress>(own.page, own.token, 0, request_);

    float score = 0.0f;
    FMHA_NO_UNROLL
    for (int first = 0; first < isa::kWarpLanes; first += kStepKeys) {
      Key keys[Atom::kRows];
      float sums[Atom::kRows] = {};
      FMHA_UNROLL
      for (int row = 0; row < Atom::kRows; ++row)
        keys[row] = shuffle_words(own, first + row * kLaneGroups + Atom::lane_group(lane_));
      FMHA_NO_UNROLL
      for (int head = 0; head < params_.attention.heads; head += kHeads) add_heads(sums, keys, head);
      FMHA_UNROLL
      for (int row = 0; row < Atom::kRows; ++row) {
        float sum = sums[row] + isa::shuffle(sums[row], lane_ ^ Atom::lane_of(1, 0));
        sum += isa::shuffle(sum, lane_ ^ Atom::lane_of(2, 0));
        sum = isa::shuffle(sum, Atom::lane_of(0, lane_ % kLaneGroups));
        if (lane_ / kLaneGroups == first / kLaneGroups + row) score = sum;
      }
    }
    return score;
  }

 private:
  struct Key {
    int64_t page;
    uint32_t token, is_readable;
    float descale;
    uint32_t padding;
  };

  FMHA_DEVICE int terms_of_q() const { return params_.attention.q.type == DType::f16 ? 2 : 1; }

  // 0 if K needs no rounding and no descale of a group.
  FMHA_DEVICE int terms_of_k() const {
    const PagedCache& cache = isa::reloaded(params_).attention.cache;
    const BlockScaling& blocks = cache.k_blocks;
    if (!blocks.descale.data) return cache.k.type == DType::f16 ? 2 : 0;
    if (blocks.descale_type == DType::f32) return 3;
    const bool is_exact =
        blocks.descale_type == DType::e8m0 ? cache.k.type != DType::f16 : cache.k.type == DType::e2m1;
    return is_exact ? 1 : 2;
  }

  FMHA_DEVICE void add_heads(float (&sums)[Atom::kRows], const Key (&keys)[Atom::kRows], int first_head) {
    const int heads = params_.attention.heads - first_head;
    Products products;
    FMHA_NO_UNROLL
    for (int channel = 0; channel < params_.attention.q.channels; channel += kChannels) {
      FMHA_NO_UNROLL
      for (int term = 0; term < terms_of_q(); ++term) {
        stage_q(first_head, channel, term);
        multiply(products, keys, channel, heads);
      }
    }
    const int lane = isa::opaque(lane_);  // or the columns' heads would wait in registers, and spill on sm_80
    FMHA_UNROLL
    for (int column = 0; column < Products::kColumns; ++column) {
      const int head = column / Atom::kBlockColumns * kLaneGroups +
                       Atom::lane_in_row(lane) * Atom::kBlockColumns + column % Atom::kBlockColumns;
      const float weight = load<float>(smem_ + (kWeightsOffset + head * 4));
      FMHA_UNROLL
      for (int row = 0; row < Atom::kRows; ++row) {
        const float product = isa::multiply_unfused(products.get(row, column), keys[row].descale);
        // A NaN passes, unless it comes of a head that is only padding.
        const bool counts = !(product < 0.0f) & (head < heads);
        sums[row] = FMHA_MATH(fmaf)(weight, counts ? product : 0.0f, sums[row]);
      }
    }
  }

  FMHA_DEVICE void multiply(Products& products, const Key (&keys)[Atom::kRows], int first_channel,
                            int heads) const {
    const PagedCache& cache = isa::reloaded(params_).attention.cache;
    const auto row_of = [&](int row) {
      return ScaledRow(cache.k, cache.k_blocks, keys[row].page, keys[row].token, 0, request_,
                       keys[row].is_readable);
    };
    const auto channel_of = [&](int step) {
      return first_channel + step * kDepth + Atom::lane_in_row(lane_) * kVecElems;
    };
    const int terms = terms_of_k();
    Words<4> vecs[Atom::kRows];
    if (terms == 0) {
      // All loads start before the first is used.
      Words<4> stored[kChannels / kDepth][Atom::kRows];
      FMHA_UNROLL
      for (int i = 0; i < kChannels / kDepth * Atom::kRows; ++i)
        stored[i / Atom::kRows][i % Atom::kRows] =
            row_of(i % Atom::kRows).stored(channel_of(i / Atom::kRows), cache.k.type);
      FMHA_UNROLL
      for (int step = 0; step < kChannels / kDepth; ++step) {
        FMHA_UNROLL
        for (int row = 0; row < Atom::kRows; ++row)
          vecs[row] = EightFloats::as_bf16(stored[step][row], cache.k.type);
        multiply_step(products, vecs, step, heads);
      }
      return;
    }
    FMHA_NO_UNROLL
    for (int i = 0; i < kChannels / kDepth * terms; ++i) {
      const int step = i % (kChannels / kDepth);
      FMHA_UNROLL
      for (int row = 0; row < Atom::kRows; ++row)
        vecs[row] =
            row_of(row).dequantized(channel_of(step)).template term<DType::bf16>(i / (kChannels / kDepth));
      multiply_step(products, vecs, step, heads);
    }
  }

  FMHA_DEVICE void multiply_step(Products& products, const Words<4> (&vecs)[Atom::kRows], int step,
                                 int heads) const {
    Words<4> operands[Atom::kRows];
    FMHA_UNROLL
    for (int i = 0; i < Atom::kRows; ++i) operands[i] = Atom::operand_of(vecs, i);
    const SharedAddress own =
        smem_ + (Atom::lane_group(lane_) * kPitch + step * kDepth * 2 + Atom::lane_in_row(lane_) * kVecBytes);
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half * kHeads / 2 >= heads) break;
      FMHA_UNROLL
      for (int block = half * kBlocks / 2; block < (half + 1) * kBlocks / 2; ++block)
        Atom::multiply_add(products, block, operands, load<Words<4>>(own + block * kLaneGroups * kPitch));
      wait_for_mmas(products.block);
    }
  }

  // Unless that part of Q is there already.
  FMHA_DEVICE void stage_q(int first_head, int first_channel, int term) {
    const int part = (first_head / kHeads * 8 + first_channel / kChannels) * 2 + term;
    if (part == staged_) return;
    staged_ = part;
    const SelectParams& params = isa::reloaded(params_);
    const RowsView& q = params.attention.q;
    isa::barrier();  // every warp has left the part before
    FMHA_NO_UNROLL
    for (int index = isa::thread_index(); index < kHeads * kChannels / kVecElems; index += kSelectThreads) {
      const int head = index / (kChannels / kVecElems), channel = index % (kChannels / kVecElems) * kVecElems;
      const bool has_head = first_head + head < params.attention.heads;
      EightFloats floats{};
      if (has_head && first_channel + channel < q.channels) {
        const GlobalAddress source = q.at<GlobalAddress>(row_, first_head + head, first_channel + channel);
        floats = EightFloats::of(ElementVector::load_from(source, q.type, q.is_aligned()).as_stored(q.type),
                                 q.type);
      }
      store(smem_ + (head * kPitch + channel * 2), floats.term<DType::bf16>(term));
      if (channel == 0) {
        store(smem_ + (kWeightsOffset + head * 4),
              has_head ? load<float>(params.weights.at<GlobalAddress>(row_, first_head + head)) : 0.0f);
      }
    }
    isa::barrier();
  }

  const SelectParams& params_;
  const uint32_t row_;
  const int request_;
  const SharedAddress smem_;
  const int lane_;
  int staged_ = -1;
};

}  // namespace fmha
