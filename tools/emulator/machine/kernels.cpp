#include "machine/kernels.h"

#include <cxxabi.h>

#include <map>
#include <memory>
#include <stdexcept>

#include "machine/global.h"
#include "machine/settings.h"

namespace emulator {
namespace {

// A function, since kernels list themselves while other files' statics are still being made.
std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

void interpret(const Kernel& kernel, fmha::Grid grid, const void* arguments) {
  const std::vector<int64_t> pairs = allocations();
  if (!settings.interpreter(kernel.name.c_str(), grid.first_block, grid.blocks, grid.threads,
                            grid.shared_bytes, arguments, kernel.argument_bytes, pairs.data(),
                            pairs.size() / 2)) {
    throw std::runtime_error("fmha: the interpreter failed");
  }
}

}  // namespace

const Kernel& list_kernel(const std::type_info& type, int threads, int warp_lanes, int argument_bytes,
                          void (*run)(const void* arguments, uint32_t block)) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), free);
  return kernels()[name.get()] = {name.get(), threads, warp_lanes, argument_bytes, run};
}

void run_grid(const Kernel& kernel, fmha::Grid grid, const void* arguments) {
  if (grid.blocks == 0 || grid.threads != kernel.threads) throw std::runtime_error("fmha: an invalid launch");
  start_global_launch(arguments, kernel.argument_bytes);
  if (settings.interpreter) return interpret(kernel, grid, arguments);
  const Launch launch{kernel.name, grid.threads, kernel.warp_lanes, grid.shared_bytes,
                      [&](uint32_t block) { kernel.run(arguments, block); }};
  for (uint32_t block = 0; block < grid.blocks; ++block) run_block(launch, grid.first_block + block);
}

}  // namespace emulator

const emulator::Kernel* find_kernel(const char* class_name) {
  const auto found = emulator::kernels().find(class_name);
  return found == emulator::kernels().end() ? nullptr : &found->second;
}

const char* run_found_kernel(const emulator::Kernel* kernel, fmha::Grid grid, const void* arguments) {
  static std::string finding;
  try {
    emulator::run_grid(*kernel, grid, arguments);
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (finding = error.what()).c_str();
  }
}
