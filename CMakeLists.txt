cmake_minimum_required(VERSION 3.25)
project(mpx VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "Exact, reproducible mixed-precision collectives")

set(MPX_WITH_MPI AUTO CACHE STRING "Build the MPI transport: ON, OFF, or AUTO to use MPI if found")
set(MPX_WITH_CUDA AUTO CACHE STRING "Build the GPU path: ON, OFF, or AUTO to use CUDA and NCCL if found")
option(MPX_BUILD_BENCH "Build mpx-bench, which needs MPI" ${PROJECT_IS_TOP_LEVEL})
option(MPX_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
option(MPX_BUILD_TESTS "Build the tests" OFF)
option(MPX_WERROR "Treat compiler warnings as errors" OFF)
set(MPX_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

# The library that users link. Each folder adds its own objects and public headers to it.
add_library(mpx SHARED)
add_library(mpx::mpx ALIAS mpx)
mpx_configure(mpx)
mpx_add_public_headers(include)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(mpx PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(mpx PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${exports} LINKER_LANGUAGE CXX MPX_PRECOMPILED "")

add_subdirectory(reduce)
add_subdirectory(comm)
add_subdirectory(scaler)
add_subdirectory(optim)
add_subdirectory(capi)
if(MPX_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(MPX_BUILD_BENCH OR MPX_BUILD_TESTS)
  add_subdirectory(bench)
endif()
if(MPX_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  include(cmake/FastBuild.cmake)
endif()

include(cmake/Install.cmake)
