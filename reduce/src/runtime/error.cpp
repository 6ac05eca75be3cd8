#include "mpx/error.hpp"

#include <cxxabi.h>

#include <array>

#include "reduce/names.hpp"
#include "reduce/runtime/errors.hpp"

namespace mpx {

std::string_view to_string(ErrorCode code) {
  static constexpr std::array<detail::Names, 10> kNames = {{{"invalid_argument"},
                                                            {"mismatch"},
                                                            {"timeout"},
                                                            {"transport"},
                                                            {"aborted"},
                                                            {"system"},
                                                            {"diverged"},
                                                            {"file"},
                                                            {"format"},
                                                            {"device"}}};
  return detail::canonical_name(kNames, "error code", static_cast<std::size_t>(code) - 1);
}

Error detail::out_of_memory() noexcept {
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): see kPrepared.
  static const auto* const kError = new Error(ErrorCode::system, "out of memory");
  return *kError;
}

// That message is made while the library loads, when there still is memory.
[[maybe_unused]] const ErrorCode kPrepared = detail::out_of_memory().code();

Error detail::current_error() {
  const auto from_transport = [](const char* what) {
    try {
      return Error(ErrorCode::transport, what);
    } catch (const std::bad_alloc&) {
      return out_of_memory();
    }
  };
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const std::exception& error) {
    return from_transport(error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being cancelled.
  } catch (...) {
    return from_transport("an exception of unknown type");
  }
}

}  // namespace mpx
