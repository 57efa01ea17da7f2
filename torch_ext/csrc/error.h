// Errors reach Python as RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace fmha {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  ((message << "fmha: ") << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace fmha

// A macro, so that the message's parts are evaluated only on failure.
#define FMHA_REQUIRE(condition, ...) ((condition) ? void() : ::fmha::fail(__VA_ARGS__))
