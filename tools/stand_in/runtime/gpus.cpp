#include "gpus.h"

#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "calls.h"

namespace stand_in {
namespace {

std::vector<Gpu> read_gpus() {
  const char* variable = std::getenv("FMHA_STAND_IN_GPUS");
  std::istringstream lines(variable ? variable : "");
  std::vector<Gpu> all;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    Gpu& gpu = all.emplace_back();
    fields >> std::quoted(gpu.name) >> gpu.major >> gpu.minor >> gpu.multiprocessors >> gpu.shared_bytes;
    for (std::string library; fields >> std::quoted(library);) gpu.emulators.push_back(library);
  }
  return all;
}

}  // namespace

const std::vector<Gpu>& gpus() {
  static const auto& all = *new std::vector<Gpu>(read_gpus());
  return all;
}

const Gpu& gpu(int device) {
  require(0 <= device && device < int(gpus().size()), Error::invalid_device);
  return gpus()[device];
}

}  // namespace stand_in
