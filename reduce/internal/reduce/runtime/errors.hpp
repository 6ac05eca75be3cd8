// Making an Error when there may be no memory for its message.
#pragma once

#include <new>
#include <string>

#include "mpx/error.hpp"

namespace mpx::detail {

// It allocates nothing, and neither does a copy of an Error.
Error out_of_memory() noexcept;

// The exception being handled, as an Error. One of another type is taken to come from a
// transport, unless it is bad_alloc.
Error current_error();

// `error` with `subject()` in front, if there is memory for that.
template <class Subject>
Error with_subject(const Subject& subject, const Error& error) noexcept {
  try {
    return {error.code(), std::string(subject()) + ": " + error.what()};
  } catch (const std::bad_alloc&) {
    return error;
  }
}

}  // namespace mpx::detail
