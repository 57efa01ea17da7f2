#include "interrupts.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "error.h"

// Of Python's stable ABI. They are weak, so that the library also loads in a program without Python.
#define FMHA_FROM_PYTHON extern "C" __attribute__((weak, visibility("default")))
struct PyObject;
FMHA_FROM_PYTHON int Py_IsInitialized();
FMHA_FROM_PYTHON int PyGILState_Ensure();
FMHA_FROM_PYTHON void PyGILState_Release(int state);
FMHA_FROM_PYTHON int PyErr_CheckSignals();
FMHA_FROM_PYTHON void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
FMHA_FROM_PYTHON void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
FMHA_FROM_PYTHON int Py_AddPendingCall(int (*function)(void*), void* argument);

namespace fmha {
namespace {

constexpr int64_t kMsBetweenChecks = 100;  // each may wait 5 ms for the GIL

thread_local InterruptibleCall* current_call = nullptr;

int64_t now_ms() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

struct PythonException {
  PyObject *type, *value, *traceback;
};

int raise_in_python(void* pending) {
  const std::unique_ptr<PythonException> exception(static_cast<PythonException*>(pending));
  PyErr_Restore(exception->type, exception->value, exception->traceback);
  return -1;
}

// Returns whether one raised.
bool run_signal_handlers() {
  const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread || !Py_IsInitialized || !Py_IsInitialized()) return false;
  auto exception = std::make_unique<PythonException>();
  const int gil = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  if (raised) PyErr_Fetch(&exception->type, &exception->value, &exception->traceback);
  const bool is_lost = raised && Py_AddPendingCall(raise_in_python, exception.release()) != 0;
  PyGILState_Release(gil);
  FMHA_REQUIRE(!is_lost, "a signal interrupted the call, so the results are incomplete");
  return raised;
}

}  // namespace

InterruptibleCall::Scope::Scope(InterruptibleCall* call) : outer_(std::exchange(current_call, call)) {}
InterruptibleCall::Scope::~Scope() { current_call = outer_; }

// Each thread's variable has an address of its own.
InterruptibleCall::InterruptibleCall()
    : caller_(&current_call), next_check_ms_(now_ms() + kMsBetweenChecks) {}

InterruptibleCall* InterruptibleCall::current() { return current_call; }

bool InterruptibleCall::is_caller() const { return caller_ == &current_call; }

bool InterruptibleCall::is_interrupted() {
  if (!interrupted_ && is_caller() && now_ms() >= next_check_ms_) {
    interrupted_ = run_signal_handlers();
    next_check_ms_ = now_ms() + kMsBetweenChecks;
  }
  return interrupted_;
}

void stop_if_interrupted() {
  if (current_call && current_call->is_interrupted()) throw InterruptibleCall::Interrupted();
}

}  // namespace fmha
