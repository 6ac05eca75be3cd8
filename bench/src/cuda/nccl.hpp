// NCCL's functions for the bench's own use. mpx may not have loaded the library.
#pragma once

#include <nccl.h>

namespace mpx::bench {

// These two throw.
void* find_in_nccl(const char* name);
void check_nccl(ncclResult_t result);

// Each use looks its function up once.
#define MPX_NCCL(function)                                                                      \
  [] {                                                                                          \
    static const auto found = reinterpret_cast<decltype(&(function))>(find_in_nccl(#function)); \
    return found;                                                                               \
  }()

}  // namespace mpx::bench
