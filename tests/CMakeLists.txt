find_package(GTest 1.12 CONFIG QUIET)
mpx_need(GTest_FOUND "GoogleTest 1.12 or later for its tests" libgmock-dev gmock-devel gmock)
include(GoogleTest)

set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl_tcp_if_include=lo
  MPX_SOCKET_IFNAME=lo
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  # Other tests run beside these, so no rank may hold on to a core. Probing for networks takes time.
  OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1)
if(MPX_SANITIZE)
  add_compile_definitions(MPX_SANITIZED)
endif()

# The tests' own code is slow to optimize, and is seldom where their time goes.
function(mpx_test_target target)
  mpx_configure(${target})
  target_compile_options(${target} PRIVATE -Og -Wno-sign-compare)
  set_target_properties(${target} PROPERTIES MPX_PRECOMPILED test)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE GTest::gmock)
endfunction()

add_library(test_support STATIC support/elements.cpp support/expectations.cpp
  support/net.cpp support/world.cpp)
mpx_test_target(test_support)
target_compile_options(test_support PRIVATE -O1)
target_link_libraries(test_support PUBLIC mpx_oracle PRIVATE mpx_optim)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)

add_library(disk_hook STATIC support/disk_hook.cpp)
mpx_test_target(disk_hook)
# Under ThreadSanitizer the linker also wraps the calls of shared libraries, which must see these.
set_target_properties(disk_hook PROPERTIES CXX_VISIBILITY_PRESET default MPX_PRECOMPILED "")
target_link_options(disk_hook INTERFACE
  LINKER:--wrap=open,--wrap=pread,--wrap=write,--wrap=fsync,--wrap=rename,--wrap=unlink)

add_library(allocations OBJECT support/allocations.cpp)
mpx_test_target(allocations)
set_target_properties(allocations PROPERTIES CXX_VISIBILITY_PRESET default MPX_PRECOMPILED "")

add_library(one_mapping STATIC support/one_mapping.cpp)
mpx_test_target(one_mapping)
target_link_options(one_mapping INTERFACE LINKER:--wrap=mmap,--wrap=munmap)

# These reach inside, so they link the layers and not the shared library.
set(layers mpx_reduce mpx_comm mpx_scaler mpx_optim)
set(library ${layers} mpx_reduce_kernels mpx_comm_kernels mpx_optim_kernels)
function(mpx_add_suite name)
  add_executable(${name}_test ${ARGN})
  mpx_test_target(${name}_test)
  target_link_libraries(${name}_test PRIVATE test_support ${library} GTest::gtest_main)
  if(MPX_SANITIZE STREQUAL thread)
    target_link_libraries(${name}_test PRIVATE one_mapping)
  endif()
  set(discovery ${name}_test NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  set(properties PROPERTIES LABELS ${name} TIMEOUT 900)
  gtest_discover_tests(${discovery} TEST_FILTER -Scale.* ${properties})
  # One at a time, since under ThreadSanitizer each can take over 8 GB.
  gtest_discover_tests(${discovery} TEST_FILTER Scale.* ${properties} RESOURCE_LOCK memory)
endfunction()

# Makes <name>_tests: tests that are compiled once, and run on the host, a GPU and the simulator.
function(mpx_add_shared_tests name)
  add_library(${name}_tests OBJECT ${ARGN})
  mpx_test_target(${name}_tests)
  target_link_libraries(${name}_tests PUBLIC test_support PRIVATE mpx_optim)
endfunction()

mpx_add_suite(reduce reduce/arguments_test.cpp reduce/blocks_test.cpp reduce/codec_test.cpp
  reduce/lossless_test.cpp reduce/measure_test.cpp reduce/sum_test.cpp)

mpx_add_shared_tests(comm comm/compare_test.cpp comm/feedback_test.cpp comm/layouts_test.cpp
  comm/mistakes_test.cpp comm/numbers_test.cpp comm/property_test.cpp comm/shapes_test.cpp comm/shared_memory_test.cpp
  comm/wire_test.cpp)
mpx_add_suite(comm $<TARGET_OBJECTS:comm_tests> comm/async_test.cpp comm/example_algorithm_test.cpp
  comm/first_round_test.cpp comm/packing_test.cpp comm/repeat_test.cpp comm/setup_test.cpp
  comm/tcp_test.cpp comm/traffic_test.cpp)
target_include_directories(comm_test PRIVATE ${PROJECT_SOURCE_DIR}/comm/src)
target_compile_definitions(comm_test PRIVATE MPX_HAS_CUDA=$<BOOL:${MPX_HAS_CUDA}>)

mpx_add_shared_tests(scaler scaler/fp8_test.cpp scaler/gradients_test.cpp
  scaler/loss_scaler_test.cpp scaler/policy_test.cpp scaler/state_test.cpp)
mpx_add_suite(scaler $<TARGET_OBJECTS:scaler_tests>)

mpx_add_shared_tests(optim optim/accumulate_test.cpp optim/bits_test.cpp optim/checkpoint_test.cpp
  optim/damage_test.cpp optim/lean_test.cpp optim/local_test.cpp optim/moments_test.cpp optim/plan_test.cpp optim/queued_test.cpp
  optim/replicas_test.cpp optim/semantics_test.cpp optim/set_state_test.cpp optim/step_test.cpp
  optim/wire_test.cpp)
mpx_add_suite(optim $<TARGET_OBJECTS:optim_tests> optim/arithmetic_test.cpp optim/async_test.cpp
  optim/fixture_test.cpp optim/saving_test.cpp)
target_include_directories(optim_tests PRIVATE ${PROJECT_SOURCE_DIR}/optim/src)
target_include_directories(optim_test PRIVATE ${PROJECT_SOURCE_DIR}/optim/src)
target_link_libraries(optim_test PRIVATE disk_hook mpx_xxhash)
set_source_files_properties(optim/fixture_test.cpp faults/stall_test.cpp PROPERTIES
  COMPILE_DEFINITIONS MPX_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

mpx_add_suite(faults faults/corruption_test.cpp faults/deadline_test.cpp faults/limits_test.cpp
  faults/scenarios.cpp faults/shared_folder_test.cpp faults/sockets.cpp faults/stall_test.cpp faults/sweep.cpp faults/sweep_test.cpp)
target_link_libraries(faults_test PRIVATE allocations disk_hook)
if(MPX_SANITIZE)
  target_sources(faults_test PRIVATE comm/shared_memory_test.cpp)
endif()

if(MPX_HAS_CUDA)
  mpx_add_shared_tests(device device/cooperative_test.cpp device/graph_step_test.cpp
    device/kernels_test.cpp device/main.cpp device/peer_copy.cpp device/peer_test.cpp
    device/streams_test.cpp device/unchecked_test.cpp)
  target_include_directories(device_tests PRIVATE ${PROJECT_SOURCE_DIR}/comm/src)
  target_link_libraries(device_tests PUBLIC mpx_cuda_headers)
  mpx_add_kernels(device_tests WITH_STACK device/all_ranks.cu)
  set(device_suites comm_tests scaler_tests optim_tests device_tests disk_hook)
  add_executable(device_test)
  mpx_test_target(device_test)
  target_link_libraries(device_test PRIVATE ${device_suites} device_tests_kernels ${library})
  mpx_add_shared_tests(processes device/processes_test.cpp faults/sockets.cpp)
  target_link_libraries(processes_tests PUBLIC mpx_cuda_headers)
  mpx_add_suite(processes)
  target_link_libraries(processes_test PRIVATE processes_tests)
  add_test(NAME Device.TheSuitesPassOnARealGpu COMMAND device_test)
  set_tests_properties(Device.TheSuitesPassOnARealGpu PROPERTIES LABELS device SKIP_RETURN_CODE 77 RUN_SERIAL ON)
  file(CONFIGURE OUTPUT rounding.cu CONTENT
    "__global__ void kernel(float* x) { x[0] = sqrtf(x[1]) / x[2] * x[3] + x[4]; }\n")
  add_test(NAME Device.AUsersFlagsChangeNoRounding COMMAND ${CMAKE_CUDA_COMPILER}
    --use_fast_math -ftz=true ${MPX_NVCC_FLAGS} -ptx -o - ${CMAKE_CURRENT_BINARY_DIR}/rounding.cu)
  set_tests_properties(Device.AUsersFlagsChangeNoRounding PROPERTIES LABELS device
    PASS_REGULAR_EXPRESSION "sqrt.rn.f32.*div.rn.f32.*mul.rn.f32.*add.rn.f32")
  add_test(NAME Device.ThePeerKernelsPtxHasItsOrdersAndScopes COMMAND_EXPAND_LISTS
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/device/ptx_test.sh ${CMAKE_CUDA_COMPILER} -std=c++20 -O3
    ${MPX_NVCC_FLAGS} "-I$<JOIN:$<TARGET_PROPERTY:mpx_comm_kernels,INCLUDE_DIRECTORIES>,;-I>"
    ${PROJECT_SOURCE_DIR}/comm/src/peer/cuda/kernel.cu)
  set_tests_properties(Device.ThePeerKernelsPtxHasItsOrdersAndScopes PROPERTIES LABELS device)
  # The build of the kernels is the check for spills. This shows that it can fail.
  if(MPX_WERROR)
    add_test(NAME Device.ASpillFailsTheBuild COMMAND_EXPAND_LISTS COMMAND ${CMAKE_CUDA_COMPILER}
      -std=c++20 -cubin -arch=sm_90 -o /dev/null ${PROJECT_SOURCE_DIR}/reduce/src/cuda/measure.cu
      "$<TARGET_PROPERTY:mpx_reduce_kernels,COMPILE_OPTIONS>"
      "-I$<JOIN:$<TARGET_PROPERTY:mpx_reduce_kernels,INCLUDE_DIRECTORIES>,;-I>"
      -Xptxas=--maxrregcount=24,--override-directive-values)
    set_tests_properties(Device.ASpillFailsTheBuild PROPERTIES LABELS device
      PASS_REGULAR_EXPRESSION "ptxas error *: Registers are spilled")
  endif()
  if(TARGET mpx-kernel-bench AND NOT MPX_SANITIZE)
    add_test(NAME Device.GpuCheckPacksItself COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/device/pack_test.sh ${PROJECT_BINARY_DIR})
    set_tests_properties(Device.GpuCheckPacksItself PROPERTIES LABELS device)
  endif()
  add_subdirectory(sim)
else()
  add_test(NAME WithCuda COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no CUDA")
  set_tests_properties(WithCuda PROPERTIES LABELS "device;device-sim" SKIP_REGULAR_EXPRESSION skipped)
endif()

add_library(fuzz_readers STATIC fuzz/readers.cpp)
mpx_test_target(fuzz_readers)
target_include_directories(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/optim/src)
target_link_libraries(fuzz_readers PRIVATE test_support mpx_optim nlohmann_json::nlohmann_json)
mpx_add_suite(fuzz fuzz/readers_test.cpp)
target_link_libraries(fuzz_test PRIVATE fuzz_readers)
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp)
mpx_test_target(fuzzer)
target_link_libraries(fuzzer PRIVATE fuzz_readers ${library} -fsanitize=fuzzer)

mpx_add_suite(example examples/model_test.cpp ${PROJECT_SOURCE_DIR}/examples/train/model.cpp)
target_include_directories(example_test PRIVATE ${PROJECT_SOURCE_DIR}/examples/train)
mpx_add_suite(oracle bench/blame_test.cpp bench/oracle_test.cpp ${PROJECT_SOURCE_DIR}/bench/src/check/blame.cpp)
target_include_directories(oracle_test PRIVATE ${PROJECT_SOURCE_DIR}/bench/src)

# CUDA's conversions are plain C++ on the host, and serve as an outside reference.
find_path(CUDA_HEADERS cuda_fp8.h HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADERS AND NOT CMAKE_CROSSCOMPILING)
  target_include_directories(oracle_test SYSTEM PRIVATE ${CUDA_HEADERS})
  target_compile_definitions(oracle_test PRIVATE MPX_HAS_CUDA_HEADERS)
endif()

if(MPX_BUILD_PYTHON)
  add_subdirectory(python)
else()
  add_test(NAME WithPython COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no Python package")
  set_tests_properties(WithPython PROPERTIES LABELS python SKIP_REGULAR_EXPRESSION skipped)
endif()

if(NOT TARGET mpx-bench)
  add_test(NAME WithMpi COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no MPI or no mpx-bench")
  set_tests_properties(WithMpi PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

# What follows runs under mpirun, on the shared library. MPI's own faults are not ours to find.
# Up to GCC 13, LeakSanitizer misreads some thread-local blocks of shared libraries, and crashes.
list(APPEND environment ASAN_OPTIONS=intercept_tls_get_addr=0
  TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp
  LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/lsan.supp:print_suppressions=0:fast_unwind_on_malloc=0)
set(with_environment ${CMAKE_COMMAND} -E env ${environment})

add_executable(mpi_test capi/collectives_test.cpp capi/diagnostics_test.cpp capi/training_test.cpp
  capi/types_test.cpp mpi/collectives_test.cpp mpi/main.cpp mpi/memory_test.cpp mpi/soak_test.cpp
  support/elements.cpp support/expectations.cpp)
mpx_test_target(mpi_test)
target_link_libraries(mpi_test PRIVATE allocations mpx_oracle mpx::mpx mpx_cuda_runtime)
function(mpx_add_mpirun name ranks filter)
  add_test(NAME Mpirun.${name} COMMAND ${with_environment}
    ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:mpi_test> --gtest_filter=${filter} ${ARGN})
  set_tests_properties(Mpirun.${name} PROPERTIES LABELS mpi TIMEOUT 900 PROCESSORS 2)
endfunction()
foreach(ranks 1 2 3 4)
  mpx_add_mpirun(On${ranks}Ranks ${ranks} -Huge.*:Soak.*)
endforeach()
mpx_add_mpirun(On8Ranks 8 *EveryCollective*:*Mismatch*:*SubCommunicator*)
mpx_add_mpirun(WithAThreadInTheBackground 3 C*:*Asynchronous* multiple)
mpx_add_mpirun(AHundredThousandRandomCalls 4 Soak.*)
mpx_add_mpirun(MoreThan2To31Elements 2 Huge.*)
set_tests_properties(Mpirun.MoreThan2To31Elements PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")

add_executable(mpi_scenarios mpi/scenarios.cpp)
mpx_configure(mpi_scenarios)
target_link_libraries(mpi_scenarios PRIVATE mpx::mpx)

add_executable(saver mpi/saver.cpp)
mpx_test_target(saver)
target_link_libraries(saver PRIVATE test_support disk_hook ${library})

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/train train)
mpx_configure(train)

if(MPX_HAS_CUDA)
  add_library(nvtx_tool MODULE device/nvtx_tool.cpp)
  mpx_configure(nvtx_tool)
  target_link_libraries(nvtx_tool PRIVATE mpx_cuda_headers)
  add_test(NAME Nvtx.AToolSeesAStepsPhasesAroundItsCalls COMMAND ${with_environment}
    NVTX_INJECTION64_PATH=$<TARGET_FILE:nvtx_tool> ${MPIEXEC_EXECUTABLE} -n 1 $<TARGET_FILE:train> --steps 1
    ${PROJECT_SOURCE_DIR}/README.md)
  set_tests_properties(Nvtx.AToolSeesAStepsPhasesAroundItsCalls PROPERTIES LABELS command PASS_REGULAR_EXPRESSION
    "domain mpx.*reduce\\(mpx::reduce_scatter\\(\\)\\).*update\\(\\)mpx::step::gather\\(mpx::allgather\\(\\)\\)")
endif()

add_executable(faulty-bench bench/faulty_mpi.cpp)
mpx_configure(faulty-bench)
# Its MPI functions must stand in for the library's, and not every mpi.h declares them visible.
set_target_properties(faulty-bench PROPERTIES CXX_VISIBILITY_PRESET default MPX_PRECOMPILED "")
target_link_libraries(faulty-bench PRIVATE mpx_bench mpx_bench_base mpx_bench_kernels mpx::mpx)

# Tests that start the programs `NEEDS` as users do.
add_library(launch STATIC support/launch.cpp)
mpx_test_target(launch)
target_compile_definitions(launch PUBLIC
  MPX_MPIEXEC="${MPIEXEC_EXECUTABLE}" MPX_BIN_DIR="${PROJECT_BINARY_DIR}/bin"
  MPX_HOSTS_SCRIPT="${PROJECT_SOURCE_DIR}/scripts/hosts.sh")
function(mpx_add_command_suite target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL;PREFIX" "SOURCES;NEEDS")
  add_executable(${target} ${arg_SOURCES})
  mpx_test_target(${target})
  target_link_libraries(${target} PRIVATE launch GTest::gtest_main nlohmann_json::nlohmann_json)
  add_dependencies(${target} ${arg_NEEDS})
  set_target_properties(${target} PROPERTIES CROSSCOMPILING_EMULATOR "${with_environment}")
  set(discovery ${target} TEST_PREFIX "${arg_PREFIX}" NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
    DISCOVERY_TIMEOUT 60)
  set(properties PROPERTIES LABELS ${arg_LABEL} TIMEOUT 900)
  # These compare speeds, or keep both cores busy.
  set(alone "*Locate*:Trainer.Reaches*")
  gtest_discover_tests(${discovery} TEST_FILTER -${alone} ${properties})
  gtest_discover_tests(${discovery} TEST_FILTER ${alone} ${properties} RUN_SERIAL ON)
endfunction()

mpx_add_command_suite(command_test LABEL command
  SOURCES bench/cluster_test.cpp bench/command_test.cpp bench/gate_test.cpp bench/replay_test.cpp
    bench/step_test.cpp examples/train_test.cpp mpi/hosts_test.cpp mpi/saver_test.cpp mpi/scenarios_test.cpp
    ${PROJECT_SOURCE_DIR}/bench/src/job/page.cpp ${PROJECT_SOURCE_DIR}/bench/src/step/shapes.cpp
  NEEDS mpx-bench mpx-checkpoint mpx-history faulty-bench mpi_scenarios saver train)
target_include_directories(command_test PRIVATE ${PROJECT_SOURCE_DIR}/bench/src)
if(MPX_HAS_CUDA)
  mpx_add_command_suite(bench_sim_test LABEL device-sim PREFIX Sim.
    SOURCES sim/bench_test.cpp NEEDS simulated-bench simulated-kernel-bench simulated-manual)
endif()

# The users' programs also build in the tree, so that the warnings and the lint see them.
add_executable(user package/user.cpp)
add_executable(fit ${PROJECT_SOURCE_DIR}/examples/c/fit.c)
foreach(program user fit)
  mpx_configure(${program})
  target_link_libraries(${program} PRIVATE mpx::mpx)
endforeach()
set_target_properties(fit PROPERTIES MPX_PRECOMPILED "")

# A sanitized library cannot be linked into a plain program.
if(NOT MPX_SANITIZE)
  add_test(NAME Package.IsFoundByCMakeAndPkgConfigFromAMovedPrefix COMMAND ${with_environment}
    ${CMAKE_CURRENT_SOURCE_DIR}/package/check.sh ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE} ${CMAKE_CXX_COMPILER}
    ${CMAKE_C_COMPILER})
  set_tests_properties(Package.IsFoundByCMakeAndPkgConfigFromAMovedPrefix PROPERTIES LABELS package)
endif()
