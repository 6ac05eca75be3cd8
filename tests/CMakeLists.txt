find_package(GTest 1.12 CONFIG REQUIRED)
include(GoogleTest)

set(environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
if(MPX_SANITIZE)
  add_compile_definitions(MPX_SANITIZED)
endif()

# The tests' own code is slow to optimize, and is seldom where their time goes.
function(mpx_test_target target)
  mpx_configure(${target})
  target_compile_options(${target} PRIVATE -O1 -Wno-sign-compare)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE GTest::gmock)
endfunction()

add_library(test_support STATIC support/deferred_device.cpp support/expectations.cpp
  support/net.cpp support/thread_network.cpp support/world.cpp)
mpx_test_target(test_support)
target_link_libraries(test_support PUBLIC mpx_oracle PRIVATE mpx_optim)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)

add_library(disk_hook STATIC support/disk_hook.cpp)
mpx_test_target(disk_hook)
target_link_options(disk_hook INTERFACE
  LINKER:--wrap=open,--wrap=pread,--wrap=write,--wrap=fsync,--wrap=rename,--wrap=unlink)

# These reach inside, so they link the layers and not the shared library.
set(layers mpx_reduce mpx_comm mpx_scaler mpx_optim)
function(mpx_add_suite name)
  add_executable(${name}_test ${ARGN})
  mpx_test_target(${name}_test)
  target_link_libraries(${name}_test PRIVATE test_support ${layers} GTest::gtest_main)
  gtest_discover_tests(${name}_test NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${name} TIMEOUT 900)
endfunction()

mpx_add_suite(reduce reduce/arguments_test.cpp reduce/blocks_test.cpp reduce/codec_test.cpp
  reduce/measure_test.cpp reduce/sum_test.cpp)
mpx_add_suite(comm comm/deadline_test.cpp comm/group_test.cpp comm/mistakes_test.cpp
  comm/numbers_test.cpp
  comm/property_test.cpp comm/setup_test.cpp comm/shapes_test.cpp comm/traffic_test.cpp)
target_include_directories(comm_test PRIVATE ${PROJECT_SOURCE_DIR}/comm/src)
mpx_add_suite(scaler scaler/fp8_test.cpp scaler/gradients_test.cpp scaler/loss_scaler_test.cpp
  scaler/policy_test.cpp scaler/state_test.cpp)
mpx_add_suite(optim optim/bits_test.cpp optim/checkpoint_test.cpp optim/damage_test.cpp
  optim/moments_test.cpp optim/saving_test.cpp optim/semantics_test.cpp optim/step_test.cpp)
target_include_directories(optim_test PRIVATE ${PROJECT_SOURCE_DIR}/optim/src)
target_link_libraries(optim_test PRIVATE disk_hook)
add_library(fuzz_readers STATIC fuzz/readers.cpp)
mpx_test_target(fuzz_readers)
target_include_directories(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/optim/src)
target_link_libraries(fuzz_readers PRIVATE test_support mpx_optim)
mpx_add_suite(fuzz fuzz/readers_test.cpp)
target_link_libraries(fuzz_test PRIVATE fuzz_readers)
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp)
mpx_test_target(fuzzer)
target_link_libraries(fuzzer PRIVATE fuzz_readers ${layers} -fsanitize=fuzzer)

mpx_add_suite(example examples/model_test.cpp ${PROJECT_SOURCE_DIR}/examples/train/model.cpp)
target_include_directories(example_test PRIVATE ${PROJECT_SOURCE_DIR}/examples/train)
mpx_add_suite(oracle bench/oracle_test.cpp)

# CUDA's conversions are plain C++ on the host, and serve as an outside reference.
find_path(CUDA_HEADERS cuda_fp8.h HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADERS AND NOT CMAKE_CROSSCOMPILING)
  target_include_directories(oracle_test SYSTEM PRIVATE ${CUDA_HEADERS})
  target_compile_definitions(oracle_test PRIVATE MPX_HAS_CUDA_HEADERS)
endif()

if(NOT TARGET mpx-bench)
  add_test(NAME WithMpi COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no MPI or no mpx-bench")
  set_tests_properties(WithMpi PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

# What follows runs under mpirun, on the shared library. MPI's own faults are not ours to find.
list(APPEND environment TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp
  LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/lsan.supp:print_suppressions=0:fast_unwind_on_malloc=0)
set(with_environment ${CMAKE_COMMAND} -E env ${environment})

add_executable(mpi_test mpi/collectives_test.cpp mpi/main.cpp mpi/memory_test.cpp support/expectations.cpp)
mpx_test_target(mpi_test)
target_link_libraries(mpi_test PRIVATE mpx_oracle mpx::mpx)
function(mpx_add_mpirun name ranks filter)
  add_test(NAME Mpirun.${name} COMMAND ${with_environment}
    ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:mpi_test> --gtest_filter=${filter})
  set_tests_properties(Mpirun.${name} PROPERTIES LABELS mpi TIMEOUT 900 RUN_SERIAL ON)
endfunction()
foreach(ranks 1 2 3 4 8)
  mpx_add_mpirun(On${ranks}Ranks ${ranks} -Huge.*)
endforeach()
mpx_add_mpirun(MoreThan2To31Elements 2 Huge.*)
set_tests_properties(Mpirun.MoreThan2To31Elements PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")

add_executable(mpi_scenarios mpi/scenarios.cpp)
mpx_configure(mpi_scenarios)
target_link_libraries(mpi_scenarios PRIVATE mpx::mpx)

add_executable(saver mpi/saver.cpp)
mpx_test_target(saver)
target_link_libraries(saver PRIVATE test_support disk_hook ${layers})

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/train train)
mpx_configure(train)

add_executable(faulty-bench bench/faulty_mpi.cpp)
mpx_configure(faulty-bench)
target_link_libraries(faulty-bench PRIVATE mpx_bench)

add_executable(command_test bench/command_test.cpp bench/step_test.cpp examples/train_test.cpp
  mpi/saver_test.cpp mpi/scenarios_test.cpp support/launch.cpp ${PROJECT_SOURCE_DIR}/bench/src/models.cpp)
target_include_directories(command_test PRIVATE ${PROJECT_SOURCE_DIR}/bench/src)
mpx_test_target(command_test)
target_link_libraries(command_test PRIVATE GTest::gtest_main nlohmann_json::nlohmann_json)
target_compile_definitions(command_test PRIVATE
  MPX_MPIEXEC="${MPIEXEC_EXECUTABLE}" MPX_BIN_DIR="${PROJECT_BINARY_DIR}/bin")
add_dependencies(command_test mpx-bench faulty-bench mpi_scenarios saver train)
set_target_properties(command_test PROPERTIES CROSSCOMPILING_EMULATOR "${with_environment}")
gtest_discover_tests(command_test NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES LABELS command TIMEOUT 900 RUN_SERIAL ON)

# The user's program also builds in the tree, as it would under add_subdirectory.
add_executable(user package/user.cpp)
mpx_configure(user)
target_link_libraries(user PRIVATE mpx::mpx)

# A sanitized library cannot be linked into a plain program.
if(NOT MPX_SANITIZE)
  add_test(NAME Package.IsFoundByCMakeAndPkgConfigFromAMovedPrefix COMMAND ${with_environment}
    ${CMAKE_CURRENT_SOURCE_DIR}/package/check.sh ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE} ${CMAKE_CXX_COMPILER})
  set_tests_properties(Package.IsFoundByCMakeAndPkgConfigFromAMovedPrefix PROPERTIES LABELS package RUN_SERIAL ON)
endif()
