// Which of a step's other work the pipelined loop issues after each MFMA. Each kind is spread evenly over
// the slots that it may use, so that little is left to issue while no MFMA runs.
#pragma once

#include "arch/cdna/mfma_slots.h"
#include "arch/cdna/mfma_stream.h"

namespace fmha {

template <class Traits>
class MfmaSchedule {
  using Stream = MfmaStream<Traits>;
  using Loader = typename Traits::template Loader<Traits>;
  static constexpr int kColumns = MmaOf<Traits>::Scores::kColumns;

 public:
  static constexpr int kSlots = Stream::kSlots, kSteps = Traits::kBlockN / Traits::kStepN;
  // LDS answers within this many slots, of 32 clocks each.
  static constexpr int kReadAhead = Traits::Arch::kLdsLatencyInMfmas;
  // Of a tile's last step. It is the first whose reads go to the next stage.
  static constexpr int kBarrierSlot = kSlots - kReadAhead;

  // Each result is used a slot after it is made, since an instruction that needs it at once has to wait.
  static constexpr Columns exponents(int slot) {
    return {slot ? exponentiated(slot + 1) : 0, exponentiated(slot + 2)};
  }
  static constexpr Columns exponentials(int slot) { return {exponentiated(slot), exponentiated(slot + 1)}; }
  static constexpr Columns roundings(int slot) {
    return {exponentiated(slot - 1) / 2 * 2, exponentiated(slot) / 2 * 2};
  }
  static constexpr Columns sums(int slot) { return {summed(slot), summed(slot + 1)}; }
  // The first halves of an InlinedScoreMod, once the new scores are there. The second halves follow a slot
  // later.
  static constexpr Columns score_mods(int slot) { return {modified(slot), modified(slot + 1)}; }
  // Of the new scores, in the slots that the exponentials have left.
  static constexpr Columns maxima(int slot) { return {compared(slot), compared(slot + 1)}; }

  // The loader's task at a slot of the tile, or -1.
  static constexpr int loader_task(int step, int slot) {
    for (int task = 0; task < Loader::kTasks; ++task) {
      if (slot_of(task) == step * kSlots + slot) return task;
    }
    return -1;
  }

 private:
  // The slots of P.V are then busy with the new scores, so the exponentials keep to those of Q.K.
  static constexpr bool kModifies = Traits::kInlinedFeatures != 0;

  static constexpr int exponentiated(int slot) {
    return share(kColumns, 0, kModifies ? Stream::kSlotsQk + 1 : Stream::kLastGroupSlot - 1, slot);
  }
  static constexpr int modified(int slot) { return share(kColumns, Stream::kSlotsQk + 2, kSlots - 2, slot); }
  static constexpr int compared(int slot) {
    if (kModifies) return modified(slot - 2) / 2 * 2;
    return 2 *
           share(kColumns / 2, larger(Stream::kLastGroupSlot - 1, Stream::kSlotsQk + 2), kSlots - 1, slot);
  }

  // Where an MFMA hides few other instructions, the sums go where the rest leaves room, the latest slots
  // first.
  static constexpr int summed(int slot) {
    if (kModifies) return exponentiated(slot - 1);
    if (Traits::Arch::kHasSpareVectorSlots) return share(kColumns, 1, kSlots, slot);
    int level = 1;
    while (room(2, level) < kColumns) ++level;
    return clamped(kColumns - room(slot, level), 0, exponentiated(slot - 1));
  }

  // The vector instructions that the slots from `first` on have room for, if each may hold `level` of them.
  static constexpr int room(int first, int level) {
    constexpr int kExponentialCost = 2, kBranchCost = 3;
    int room = 0;
    for (int slot = first; slot < kSlots; ++slot) {
      const int pairs = (roundings(slot).count() + maxima(slot).count()) / 2;
      const int used = exponents(slot).count() + kExponentialCost * exponentials(slot).count() + pairs;
      room += larger(level - used - (slot == kSlots - 1 ? kBranchCost : 0), 0);
    }
    return room;
  }

  // Asynchronous copies must arrive by this tile's barrier, so they start early. Others have a whole tile.
  static constexpr int slot_of(int task) {
    constexpr int kLoads = Loader::kTasks - Loader::kAddressTasks, kFirst = 4;
    constexpr int kRoom = (kSteps - 1) * kSlots + kBarrierSlot - 2 - kFirst;
    constexpr int kPitch = Loader::kCopiesAsync ? (kLoads > 8 ? 1 : 2) : kRoom / kLoads;
    static_assert(kPitch > 0 && kPitch * (kLoads - 1) <= kRoom);
    return task < Loader::kAddressTasks ? task : kFirst + (task - Loader::kAddressTasks) * kPitch;
  }
};

}  // namespace fmha
