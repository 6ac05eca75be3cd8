# The reference that mpx-bench and the tests judge the library by. It sees only the public headers.
add_library(mpx_oracle STATIC
  oracle/contract.cpp oracle/numbers.cpp oracle/problem.cpp oracle/suite.cpp oracle/thread_network.cpp
  oracle/tolerance.cpp oracle/trial.cpp oracle/wire_bound.cpp)
mpx_configure(mpx_oracle)
target_include_directories(mpx_oracle PUBLIC . $<TARGET_PROPERTY:mpx,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(mpx_oracle PRIVATE mpx_xxhash)
mpx_add_cuda_sources(mpx_oracle ABSENT oracle/cuda/absent.cpp oracle/cuda/device_memory.cpp)

if(NOT MPX_BUILD_BENCH)
  return()
endif()

# The objects of a program. They link neither the library nor CUDA, so that tests can give them others.
function(mpx_add_bench_objects target)
  add_library(${target} OBJECT ${ARGN})
  mpx_configure(${target})
  target_include_directories(${target} PRIVATE src)
  target_link_libraries(${target} PUBLIC mpx_oracle)
endfunction()

function(mpx_add_bench_program name)
  add_executable(${name})
  mpx_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} mpx_bench_base mpx::mpx mpx_cuda_runtime)
endfunction()

mpx_add_bench_objects(mpx_bench_base src/data/array.cpp src/data/values.cpp)
mpx_add_cuda_sources(mpx_bench_base ABSENT src/cuda/absent.cpp src/cuda/gpu.cpp src/cuda/nccl.cpp)
target_compile_definitions(mpx_bench_base PRIVATE MPX_NCCL_AT_BUILD="${NCCL_LIBRARY}")
target_link_libraries(mpx_bench_base PRIVATE ${CMAKE_DL_LIBS})

# The codec is not public, so this links its layer.
add_executable(mpx-packing-bench src/packing_bench.cpp)
mpx_configure(mpx-packing-bench)
target_include_directories(mpx-packing-bench PRIVATE src)
target_link_libraries(mpx-packing-bench PRIVATE mpx_reduce mpx_reduce_kernels nlohmann_json::nlohmann_json)

if(MPX_HAS_CUDA)
  mpx_add_bench_objects(mpx_kernel_bench src/calls/calls.cpp src/kernel_bench.cpp)
  mpx_add_kernels(mpx_kernel_bench src/cuda/nothing.cu)
  mpx_add_bench_program(mpx-kernel-bench mpx_kernel_bench mpx_kernel_bench_kernels)
endif()

if(NOT MPX_HAS_MPI)
  message(STATUS "mpx-bench is not built, since it needs MPI")
  return()
endif()

add_executable(mpx-two-builds src/two_builds.cpp)
mpx_configure(mpx-two-builds)
target_include_directories(mpx-two-builds PRIVATE src $<TARGET_PROPERTY:mpx,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(mpx-two-builds PRIVATE ${MPX_MPI_DEFINITIONS})
target_link_libraries(mpx-two-builds PRIVATE MPI::MPI_C ${CMAKE_DL_LIBS})

find_package(CLI11 2.1 CONFIG QUIET)
mpx_need(CLI11_FOUND "CLI11 2.1 or later for mpx-bench" libcli11-dev cli11-devel cli11)

mpx_add_bench_objects(mpx_bench
  src/main.cpp
  src/baselines/baselines.cpp src/baselines/device.cpp
  src/check/blame.cpp src/check/check.cpp src/check/implementation.cpp src/check/locate.cpp
  src/check/probe.cpp
  src/cli/check.cpp src/cli/cli.cpp src/cli/flags.cpp src/cli/replay.cpp src/cli/step.cpp src/cli/sweep.cpp
  src/job/floors.cpp src/job/job.cpp src/job/launcher.cpp src/job/mailbox.cpp src/job/memory.cpp src/job/page.cpp
  src/job/progress.cpp src/job/report.cpp src/job/results.cpp src/job/timing.cpp src/job/verdict.cpp
  src/job/witness.cpp
  src/replay/gradient_file.cpp src/replay/replay.cpp src/replay/replayer.cpp
  src/step/model.cpp src/step/shapes.cpp src/step/step.cpp src/step/unsharded.cpp
  src/sweep/comparison.cpp src/sweep/sweep.cpp)
target_compile_definitions(mpx_bench PRIVATE ${MPX_MPI_DEFINITIONS})
target_link_libraries(mpx_bench PRIVATE
  MPI::MPI_C CLI11::CLI11 nlohmann_json::nlohmann_json mpx_highway mpx_tensor_files mpx_xxhash)
mpx_add_cuda_sources(mpx_bench src/cuda/nccl_peer.cpp)
mpx_add_kernels(mpx_bench src/cuda/unsharded.cu)
mpx_add_bench_program(mpx-bench mpx_bench mpx_bench_kernels)
