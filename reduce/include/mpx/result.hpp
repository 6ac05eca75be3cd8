#pragma once

#include <memory>

#include "mpx/export.hpp"

namespace mpx {

namespace detail {
struct StatusData;
struct StatusAccess;
}  // namespace detail

/// The outcome of one call. Later calls never change it. A call on host memory has finished when
/// it returns, so its Result is ready at once.
class MPX_EXPORT Result {
 public:
  Result() = default;
  explicit Result(bool found_inf) : found_inf_(found_inf) {}

  /// Whether the call has finished.
  [[nodiscard]] bool ready() const;

  /// Returns once the call has finished.
  void wait() const;

  /// Waits, then says whether an input was inf or NaN or an operation overflowed. After a
  /// collective it is the same on every rank.
  [[nodiscard]] bool found_inf() const;

 private:
  bool found_inf_ = false;
};

/// A found-inf flag that the caller owns. Each call whose options name it adds its own flag, so
/// one Status covers all the buckets of a step. Copies share the flag.
class MPX_EXPORT Status {
 public:
  Status();
  Status(const Status&) = default;  // There is no move, so a Status is never empty.
  Status& operator=(const Status&) = default;

  /// Whether any call since the last reset() raised the flag.
  [[nodiscard]] bool found_inf() const;

  void reset();

 private:
  friend struct detail::StatusAccess;
  std::shared_ptr<detail::StatusData> data_;
};

}  // namespace mpx
