// Environment variables that are 0 or 1.
#pragma once

#include <cstdlib>
#include <string_view>

#include "error.h"

namespace fmha {

inline bool environment_switch(const char* name, bool if_unset) {
  const char* variable = std::getenv(name);
  const std::string_view setting = variable ? variable : "";
  FMHA_REQUIRE(setting.empty() || setting == "0" || setting == "1", name, " must be 0 or 1, got ", setting);
  return setting.empty() ? if_unset : setting == "1";
}

}  // namespace fmha
