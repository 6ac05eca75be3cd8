#include "calls.hpp"

#include <unistd.h>

#include "binding.hpp"
#include "mpx/error.hpp"
#include "mpx/interrupt.hpp"

namespace mpx::python {
namespace {

// Python runs its handlers on the main thread alone.
bool is_interrupted() {
  if (!calls->on_main_thread())
    return calls->stopping || (calls->exiting && PyGILState_GetThisThreadState() != nullptr);
  if (Py_IsInitialized() == 0) return false;
  const nb::gil_scoped_acquire gil;
  if (!calls->raised && PyErr_CheckSignals() != 0) calls->raised.emplace();
  return calls->raised.has_value();
}

void empty_torchs_cache() {
  if (calls->exiting) return;
  const nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("mpx._arrays").attr("empty_cache")();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("emptying PyTorch's cache of GPU memory");
  }
}

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (calls->exiting && !calls->on_main_thread()) return PyErr_SetNone(PyExc_SystemExit);
    const ErrorCode code = error.code();
    if (code == ErrorCode::timeout || code == ErrorCode::transport || code == ErrorCode::aborted)
      calls->failed = true;
    if (calls->raised && calls->on_main_thread()) {
      calls->raised->restore();
      return calls->raised.reset();
    }
    const std::string text = error.what();
    // A message may quote a path or a damaged file.
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    const nb::object type = nb::module_::import_("mpx._errors").attr("Error");
    PyErr_SetObject(type.ptr(), type(message, to_string(code)).ptr());
  }
}

// Once the interpreter is finalizing, it unwinds any other thread that asks for the GIL. Through a
// destructor, ours or PyTorch's, that aborts the process. Such a thread sleeps until the end
// instead, as Python 3.14 has it do.
void park_late_threads() {
  static const std::terminate_handler kBefore = std::set_terminate([] {
    while (Py_IsInitialized() == 0 && !calls->on_main_thread()) pause();
    kBefore();
  });
}

}  // namespace

void bind_calls(nb::module_& module) {
  calls = new Calls;
  module.attr("calls") = nb::capsule(calls);
  nb::register_exception_translator(raise_in_python);
  set_device_oom_handler(empty_torchs_cache);
  module.def("watch_signals", [](unsigned long main_thread) {
    calls->main_thread = main_thread;
    calls->running = 0;
    set_interrupt_check(is_interrupted);
  });
  module.def("begin_exit", [](bool failed) {
    calls->failed = calls->failed || failed;
    calls->exiting = true;
    park_late_threads();
  });
  module.def("stop_background", [](bool stop) { calls->stopping = stop; });
  module.def("any_running", [] { return calls->running > 0; });
}

}  // namespace mpx::python
