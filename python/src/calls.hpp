// Calls into the library without the GIL: how Python's signal handlers reach them, and how they end
// when the interpreter exits.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <exception>
#include <optional>

namespace mpx::python {

namespace nb = nanobind;

// The process has one, which both modules share. What is not atomic needs the GIL.
struct Calls {
  [[nodiscard]] bool on_main_thread() const { return PyThread_get_thread_ident() == main_thread; }

  std::atomic<unsigned long> main_thread = 0;
  std::atomic<int> running = 0;  // With the reports that are being logged.
  // Before and after each call.
  void (*follow_profiler)() = nullptr;
  void (*leave_profiler)() = nullptr;
  // What a signal handler has raised, until the call that it ended has unwound.
  std::optional<nb::python_error> raised;
  // A communicator has failed, and no collective has succeeded since.
  std::atomic<bool> failed = false;
  // Calls on daemon threads end with SystemExit.
  std::atomic<bool> exiting = false;
  // Asynchronous calls end too.
  std::atomic<bool> stopping = false;
};
inline Calls* calls = nullptr;

template <bool kCollective>
class Call {
 public:
  Call() {
    if (calls->exiting && !calls->on_main_thread()) {
      PyErr_SetNone(PyExc_SystemExit);
      throw nb::python_error();
    }
    ++calls->running;
    calls->follow_profiler();
    thread_ = PyEval_SaveThread();
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    PyEval_RestoreThread(thread_);
    calls->leave_profiler();
    --calls->running;
    if (kCollective && calls->failed && std::uncaught_exceptions() == 0) calls->failed = false;
  }

 private:
  PyThreadState* thread_;
};

using WithoutGil = nb::call_guard<Call<false>>;
using Collective = nb::call_guard<Call<true>>;

}  // namespace mpx::python
