# The reference that mpx-bench and the tests judge the library by. It sees only the public headers.
add_library(mpx_oracle STATIC
  oracle/contract.cpp oracle/numbers.cpp oracle/problem.cpp oracle/suite.cpp oracle/tolerance.cpp
  oracle/trial.cpp)
mpx_configure(mpx_oracle)
target_include_directories(mpx_oracle PUBLIC .
  PRIVATE $<TARGET_PROPERTY:mpx,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(mpx_oracle PRIVATE mpx_xxhash)

if(NOT MPX_BUILD_BENCH)
  return()
elseif(NOT MPX_HAS_MPI)
  message(STATUS "mpx-bench is not built, since it needs MPI")
  return()
endif()

find_package(CLI11 2.1 CONFIG REQUIRED)

add_library(mpx_bench OBJECT
  src/baselines.cpp src/check.cpp src/cli.cpp src/comparison.cpp src/job.cpp src/main.cpp
  src/memory.cpp src/models.cpp src/progress.cpp src/report.cpp src/step.cpp src/sweep.cpp
  src/timing.cpp src/trainee.cpp src/unsharded.cpp src/values.cpp src/verdict.cpp)
target_include_directories(mpx_bench PRIVATE src)
mpx_configure(mpx_bench)
target_link_libraries(mpx_bench PUBLIC mpx_oracle mpx::mpx
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json mpx_highway mpx_xxhash)
mpx_optimize_lightly(src/check.cpp src/cli.cpp src/comparison.cpp src/report.cpp src/step.cpp
  src/sweep.cpp)

add_executable(mpx-bench)
mpx_configure(mpx-bench)
target_link_libraries(mpx-bench PRIVATE mpx_bench)
