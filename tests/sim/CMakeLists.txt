# The simulated GPU. It takes the place of CUDA's runtime and of NCCL, under the library's own objects.
add_library(mpx_sim SHARED graphs.cpp machine.cpp memory.cpp messages.cpp nccl.cpp
  nccl_collectives.cpp ordering.cpp residents.cpp runtime.cpp sharing.cpp threads.cpp)
mpx_test_target(mpx_sim)
set_target_properties(mpx_sim PROPERTIES CXX_VISIBILITY_PRESET default MPX_PRECOMPILED "")
target_compile_options(mpx_sim PRIVATE -O1)
target_include_directories(mpx_sim PRIVATE ${PROJECT_SOURCE_DIR}/reduce/internal)
target_include_directories(mpx_sim INTERFACE include)
target_link_libraries(mpx_sim PUBLIC mpx_cuda_headers PRIVATE ${CMAKE_DL_LIBS})
# Sanitizers cannot follow the fibers, on which the simulator checks each access itself.
set(on_fibers -O2 -fno-sanitize=all -fcf-protection=none)
set_source_files_properties(memory.cpp ordering.cpp threads.cpp PROPERTIES COMPILE_OPTIONS "${on_fibers}")

# Makes <owner>_simulated: the sources of <owner>_kernels, compiled as C++.
function(mpx_simulate owner)
  get_target_property(sources ${owner}_kernels SOURCES)
  get_target_property(folder ${owner}_kernels SOURCE_DIR)
  list(TRANSFORM sources PREPEND ${folder}/)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  add_library(${owner}_simulated STATIC ${sources})
  mpx_test_target(${owner}_simulated)
  set_target_properties(${owner}_simulated PROPERTIES MPX_PRECOMPILED "")
  target_include_directories(${owner}_simulated PRIVATE $<TARGET_PROPERTY:${owner},INCLUDE_DIRECTORIES>)
  target_compile_options(${owner}_simulated PRIVATE ${on_fibers} -Wno-unknown-pragmas
    "SHELL:-include sim/language.hpp")
  target_link_libraries(${owner}_simulated PUBLIC mpx_sim)
endfunction()
mpx_simulate(mpx_reduce)
mpx_simulate(mpx_comm)
mpx_simulate(mpx_optim)
mpx_simulate(device_tests)
set(simulated_library ${layers} mpx_reduce_simulated mpx_comm_simulated mpx_optim_simulated)

add_executable(device_sim_test cost_test.cpp failure_test.cpp peer_test.cpp setup_test.cpp
  strictness_test.cpp ${PROJECT_SOURCE_DIR}/bench/src/step/shapes.cpp)
target_include_directories(device_sim_test PRIVATE ${PROJECT_SOURCE_DIR}/bench/src)
mpx_test_target(device_sim_test)
target_link_libraries(device_sim_test PRIVATE ${device_suites} device_tests_simulated ${simulated_library})
# These are slow to simulate, and repeat others: the moments' statistics follow from the host's bits,
# which Bits.* compares in every format. On a real GPU they all run.
set(repeats Huge.* In/Moments.TheSecond* In/Moments.AreRounded* Movement.*
  */Shapes.EveryCount*/doubling */Shapes.EveryCount*/several_hosts
  */Property.*_4 */Property.*_8)
set(discovery device_sim_test TEST_PREFIX Sim. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
if(MPX_SANITIZE STREQUAL thread)
  # With the sanitizer's own mappings for each fiber's stack, these exceed vm.max_map_count.
  set(too_many_fibers ManyTerms.OnALossyWire*:On/PeerKernels.GiveThemInPiecesOfTheUsualSize/8)
  gtest_discover_tests(${discovery} TEST_FILTER ${too_many_fibers} PROPERTIES LABELS device-sim DISABLED ON)
  list(APPEND repeats ${too_many_fibers})
endif()
list(JOIN repeats : repeats)
gtest_discover_tests(${discovery} TEST_FILTER -${repeats} PROPERTIES LABELS device-sim TIMEOUT 900)

add_executable(processes_sim_test)
mpx_test_target(processes_sim_test)
target_link_libraries(processes_sim_test PRIVATE processes_tests ${simulated_library} GTest::gtest_main)
gtest_discover_tests(processes_sim_test TEST_PREFIX Sim. NO_PRETTY_VALUES
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES LABELS device-sim TIMEOUT 900)

# The benchmarks on the simulator. Their times mean nothing, but all of their code runs.
if(TARGET mpx-kernel-bench)
  mpx_simulate(mpx_kernel_bench)
  add_executable(simulated-kernel-bench $<TARGET_OBJECTS:mpx>)
  mpx_configure(simulated-kernel-bench)
  target_link_libraries(simulated-kernel-bench PRIVATE mpx_kernel_bench mpx_bench_base
    mpx_kernel_bench_simulated ${simulated_library})
endif()
if(TARGET mpx-bench)
  mpx_simulate(mpx_bench)
  add_executable(simulated-bench $<TARGET_OBJECTS:mpx>)
  mpx_configure(simulated-bench)
  target_link_libraries(simulated-bench PRIVATE mpx_bench mpx_bench_base mpx_bench_simulated ${simulated_library})
endif()

if(MPX_HAS_MPI)
  set(page ${PROJECT_SOURCE_DIR}/docs/guides/gpu.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
  file(READ ${page} text)
  set(snippets "")
  while(text MATCHES "```cpp\n([^`]*)```(.*)")
    string(APPEND snippets "${CMAKE_MATCH_1}")
    set(text "${CMAKE_MATCH_2}")
  endwhile()
  if(NOT snippets)
    message(FATAL_ERROR "${page} has no snippet")
  endif()
  configure_file(manual.cpp.in manual.cpp @ONLY)
  add_executable(simulated-manual ${CMAKE_CURRENT_BINARY_DIR}/manual.cpp)
  mpx_configure(simulated-manual)
  target_link_libraries(simulated-manual PRIVATE ${simulated_library})
  target_include_directories(simulated-manual PRIVATE ${PROJECT_SOURCE_DIR}/include)
endif()
