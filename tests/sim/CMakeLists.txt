# The simulated GPU. It takes the place of CUDA's runtime and of NCCL, under the library's own objects.
add_library(mpx_sim SHARED graphs.cpp machine.cpp memory.cpp messages.cpp nccl.cpp
  nccl_collectives.cpp runtime.cpp threads.cpp)
mpx_test_target(mpx_sim)
set_target_properties(mpx_sim PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(mpx_sim PRIVATE ${PROJECT_SOURCE_DIR}/reduce/internal)
target_link_libraries(mpx_sim PUBLIC mpx_cuda_headers PRIVATE ${CMAKE_DL_LIBS})
# Sanitizers cannot follow the fibers, on which the simulator checks each access itself.
set(on_fibers -O2 -fno-sanitize=all -fcf-protection=none)
set_source_files_properties(threads.cpp PROPERTIES COMPILE_OPTIONS "${on_fibers}")

# Makes <owner>_simulated: the sources of <owner>_kernels, compiled as C++.
function(mpx_simulate owner)
  get_target_property(sources ${owner}_kernels SOURCES)
  get_target_property(folder ${owner}_kernels SOURCE_DIR)
  list(TRANSFORM sources PREPEND ${folder}/)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  add_library(${owner}_simulated STATIC ${sources})
  mpx_test_target(${owner}_simulated)
  target_include_directories(${owner}_simulated PRIVATE $<TARGET_PROPERTY:${owner},INCLUDE_DIRECTORIES>)
  target_compile_options(${owner}_simulated PRIVATE ${on_fibers} -Wno-unknown-pragmas
    "SHELL:-include sim/language.hpp")
  target_link_libraries(${owner}_simulated PUBLIC mpx_sim)
endfunction()
mpx_simulate(mpx_reduce)
mpx_simulate(mpx_optim)
set(simulated_library ${layers} mpx_reduce_simulated mpx_optim_simulated)

add_executable(device_sim_test cost_test.cpp failure_test.cpp setup_test.cpp strictness_test.cpp)
mpx_test_target(device_sim_test)
target_link_libraries(device_sim_test PRIVATE ${device_suites} ${simulated_library})
gtest_discover_tests(device_sim_test TEST_PREFIX Sim. TEST_FILTER -Huge.* NO_PRETTY_VALUES
  DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES LABELS device-sim TIMEOUT 900)

# The benchmarks on the simulator. Their times mean nothing, but all of their code runs.
if(TARGET mpx-kernel-bench)
  add_executable(simulated-kernel-bench $<TARGET_OBJECTS:mpx>)
  mpx_configure(simulated-kernel-bench)
  target_link_libraries(simulated-kernel-bench PRIVATE mpx_kernel_bench mpx_bench_base ${simulated_library})
  
endif()
if(TARGET mpx-bench)
  mpx_simulate(mpx_bench)
  add_executable(simulated-bench $<TARGET_OBJECTS:mpx>)
  mpx_configure(simulated-bench)
  target_link_libraries(simulated-bench PRIVATE mpx_bench mpx_bench_base mpx_bench_simulated ${simulated_library})
endif()
