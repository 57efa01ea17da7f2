#include "calls.h"

#include <map>
#include <mutex>
#include <string>

namespace stand_in {
namespace {

struct PlannedFailure {
  int successes;
  Error error;
};

auto& mutex = *new std::recursive_mutex;
auto& planned_failures = *new std::map<std::string, PlannedFailure, std::less<>>;

Error planned_failure(const char* function) {
  const auto found = planned_failures.find(function);
  if (found == planned_failures.end() || found->second.successes-- > 0) return Error::none;
  return planned_failures.extract(found).mapped().error;
}

}  // namespace

Error call(const char* function, const std::function<void()>& body) {
  const std::lock_guard lock(mutex);
  Error error = planned_failure(function);
  if (error == Error::none && device_fault == Error::none) {
    try {
      body();
    } catch (Error thrown) {
      error = thrown;
    }
  }
  if (device_fault != Error::none) error = device_fault;
  if (error != Error::none && error != Error::not_ready) last_error = error;
  return error;
}

// After that many more calls of `function`, one fails.
extern "C" void stand_in_plan_failure(const char* function, int successes, Error error) {
  const std::lock_guard lock(mutex);
  planned_failures[function] = {successes, error};
}

}  // namespace stand_in
