# What makes a build with the tests quick. Most of it would go into parsing the same headers and
# instantiating the same templates, so those are precompiled, and the tests and the bench are
# compiled several files at a time. Users' builds do without, and the lint takes each file alone.
set(MPX_STANDARD_HEADERS <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <deque>
  <filesystem> <functional> <list> <map> <memory> <mutex> <optional> <random> <set> <span> <string>
  <thread> <vector>)

# Makes mpx_<set>_headers. Targets share it through their property MPX_PRECOMPILED.
function(mpx_precompile set)
  set(source ${PROJECT_BINARY_DIR}/${set}_headers.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(mpx_${set}_headers OBJECT ${source})
  mpx_configure(mpx_${set}_headers)
  set_target_properties(mpx_${set}_headers PROPERTIES MPX_PRECOMPILED "")
  target_precompile_headers(mpx_${set}_headers PRIVATE ${MPX_STANDARD_HEADERS} ${ARGN})
endfunction()

function(mpx_use_precompiled directory)
  get_property(targets DIRECTORY ${directory} PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_target_property(set ${target} MPX_PRECOMPILED)
    if(set)
      target_precompile_headers(${target} REUSE_FROM mpx_${set}_headers)
      # A program would have -fPIE, which the headers were not compiled with.
      set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
      target_compile_options(${target} PRIVATE -fPIC)
    endif()
    if(set STREQUAL "test" OR target MATCHES "^(mpx_bench|mpx_oracle|mpx_capi|_core|train)$")
      set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
    endif()
  endforeach()
  get_property(children DIRECTORY ${directory} PROPERTY SUBDIRECTORIES)
  foreach(child ${children})
    mpx_use_precompiled(${child})
  endforeach()
endfunction()

find_package(GTest CONFIG REQUIRED)
mpx_precompile(standard)
mpx_precompile(test <gmock/gmock.h>)
target_link_libraries(mpx_test_headers PRIVATE GTest::gmock)
mpx_use_precompiled(${PROJECT_SOURCE_DIR})
