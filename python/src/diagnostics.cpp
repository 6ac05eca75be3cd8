// Long waits go to Python's logging, and ranges to PyTorch's profiler.
#include "mpx/diagnostics.hpp"

#include <cstdio>
#include <thread>

#include "binding.hpp"
#include "commands.hpp"
#include "mpx/profiler.hpp"

namespace mpx::python {
namespace {

void log_now(const LongWait& wait) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(wait.message.data(), std::ssize(wait.message), "replace"));
    nb::module_::import_("mpx._diagnostics")
        .attr("log_long_wait")(message, wait.call, wait.rank, wait.late, wait.waited.count());
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("logging a long wait of mpx");
  }
}

// Logs on a thread of its own: the holder of the GIL may be waiting for the reporting thread, and a
// logging handler that blocks must not delay a timeout.
void log_long_wait(const LongWait& wait) {
  ++calls->running;
  const std::shared_ptr<void> counted(nullptr, [](void* /*none*/) { --calls->running; });
  if (!calls->exiting) return std::thread([wait, counted] { log_now(wait); }).detach();
  std::fputs(("mpx: " + wait.message + "\n").c_str(), stderr);
}

// The profiler records the thread that started it, so only Python's own threads have ranges.
thread_local bool profiled = false;
thread_local int calls_within = 0;
thread_local std::vector<PyObject*> open_ranges;

// The class is written in C, so no signal handler runs here.
void begin_range(const char* name) {
  if (!profiled) return;
  const nb::gil_scoped_acquire gil;
  open_ranges.push_back(nullptr);
  try {
    nb::object range = nb::module_::import_("torch._C._profiler").attr("_RecordFunctionFast")(name);
    range.attr("__enter__")();
    open_ranges.back() = range.release().ptr();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("showing a call of mpx to PyTorch's profiler");
  }
}

void end_range() {
  if (!profiled) return;
  const nb::gil_scoped_acquire gil;
  const nb::object range = nb::steal(open_ranges.back());
  open_ranges.pop_back();
  if (range.is_valid()) range.attr("__exit__")(nb::none(), nb::none(), nb::none());
}

bool is_torch_profiling() {
  static PyObject* const module_name = PyUnicode_InternFromString("torch.autograd.profiler");
  static PyObject* const flag = PyUnicode_InternFromString("_is_profiler_enabled");
  PyObject* const module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  return module != nullptr && PyModule_Check(module) &&
         PyDict_GetItem(PyModule_GetDict(module), flag) == Py_True;
}

// The hooks stay, since another thread may be in a range.
void follow_profiler() {
  static constexpr ProfilerHooks kHooks = {begin_range, end_range};
  const bool on = is_torch_profiling();
  if (on) set_profiler_hooks(&kHooks);
  // A signal handler's call may come within another.
  if (calls_within++ == 0) profiled = on;
}

// A destructor may call the library with the GIL, or while Python is finalizing.
void leave_profiler() {
  if (--calls_within == 0) profiled = false;
}

}  // namespace

void bind_diagnostics(nb::module_& module) {
  set_long_wait_handler(log_long_wait);
  calls->follow_profiler = follow_profiler;
  calls->leave_profiler = leave_profiler;
  module.def(
      "dump_history", [](const std::string& directory) { dump_history(directory); }, WithoutGil());
  module.def("history_command", &history_command, WithoutGil());
}

}  // namespace mpx::python
