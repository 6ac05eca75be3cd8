#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <type_traits>
#include <vector>

#include "mpx/mpx_mpi.h"

#define ASSERT_OK(call) ASSERT_EQ(call, MPX_SUCCESS) << mpx_last_error()

#define EXPECT_FAILS(call, code, text) \
  EXPECT_EQ(call, code);               \
  EXPECT_THAT(mpx_last_error(), testing::HasSubstr(text))

namespace mpx::test {

using Floats = std::vector<float>;

inline mpx_buffer_t view(Floats& values) {
  return MPX_BUFFER_INIT(values.data(), values.size(), MPX_DTYPE_FP32, MPX_MEMORY_HOST);
}

// Destroys a handle at the end of its scope.
template <class Handle>
auto owned(Handle handle, void (*destroy)(Handle)) {
  return std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>(handle, destroy);
}

// Destroys the result, and gives its flag.
inline bool flag_of(mpx_result_t result) {
  int flag = -1;
  EXPECT_EQ(mpx_result_found_inf(result, &flag), MPX_SUCCESS) << mpx_last_error();
  mpx_result_destroy(result);
  return flag != 0;
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    mpx_comm_options_t options = MPX_COMM_OPTIONS_INIT;
    options.timeout = 120;
    ASSERT_OK(mpx_comm_from_mpi(MPI_COMM_WORLD, &options, &comm));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }
  void TearDown() override { mpx_comm_destroy(comm); }

  [[nodiscard]] bool last() const { return rank == size - 1; }
  [[nodiscard]] float own() const { return static_cast<float>(rank + 1); }
  // Of own(), over the ranks.
  [[nodiscard]] float total() const { return static_cast<float>(size * (size + 1)) / 2; }
  [[nodiscard]] float mean() const { return static_cast<float>(size + 1) / 2; }

  void expect_usable(mpx_comm_t on) const {
    Floats values(100'000, own());
    const mpx_buffer_t buffer = view(values);
    ASSERT_OK(mpx_allreduce(on, &buffer, &buffer, nullptr, nullptr));
    EXPECT_EQ(values, Floats(100'000, total()));
  }

  mpx_comm_t comm = nullptr;
  int rank = 0;
  int size = 0;
};

}  // namespace mpx::test
