// Small helpers for values that a warp's lanes hold.
#pragma once

#include "arch/arch.h"
#include "arch/bytes.h"

namespace fmha {

FMHA_DEVICE uint32_t shuffle_word(uint32_t word, int source_lane) {
  return bit_cast<uint32_t>(isa::shuffle(bit_cast<float>(word), source_lane));
}

// Replaces each 32-bit word of `value` by `change(word)`.
template <class T, class Change>
FMHA_DEVICE T map_words(const T& value, Change change) {
  struct {
    uint32_t word[sizeof(T) / 4];
  } words;
  words = bit_cast<decltype(words)>(value);
  FMHA_UNROLL
  for (uint32_t& word : words.word) word = change(word);
  return bit_cast<T>(words);
}

// `value` is the same in all lanes. Saying so moves it to scalar registers.
template <class T>
FMHA_DEVICE T uniform_words(const T& value) {
  return map_words(value, [](uint32_t word) { return isa::uniform(word); });
}

template <class T>
FMHA_DEVICE T shuffle_words(const T& value, int source_lane) {
  return map_words(value, [&](uint32_t word) { return shuffle_word(word, source_lane); });
}

}  // namespace fmha
