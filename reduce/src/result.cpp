#include "mpx/result.hpp"

#include "reduce/kernels.hpp"

namespace mpx {

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): a property of each result.
bool Result::ready() const { return true; }

void Result::wait() const {}

bool Result::found_inf() const { return found_inf_; }

Status::Status() : data_(std::make_shared<detail::StatusData>()) {}

bool Status::found_inf() const { return data_->found_inf != 0; }

void Status::reset() { *data_ = {}; }

}  // namespace mpx
