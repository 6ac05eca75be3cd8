# Finds CUDA and NCCL, and sets MPX_HAS_CUDA. The runtime is linked statically and NCCL is loaded
# when it is needed, so a program starts on a machine that has neither, and no driver.
include(CheckLanguage)

# Sets `why_not` to what is missing, if anything is.
macro(mpx_find_cuda)
  set(why_not "")
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(MPX_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
      PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(MPX_NVCC)
      file(REAL_PATH ${MPX_NVCC} nvcc)
      set(ENV{CUDACXX} ${nvcc})
    endif()
  endif()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(architectures_given "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
    enable_language(CUDA)
    find_package(CUDAToolkit 12.0)
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(why_not "there is no nvcc that works with this compiler")
  elseif(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cudart_static)
    set(why_not "it needs version 12.0 or later, with the static runtime")
  else()
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME
      ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
    find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${NCCL_ROOT} ENV NCCL_ROOT ENV NCCL_HOME
      ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
    if(NOT NCCL_INCLUDE_DIR)
      set(why_not "nccl.h was not found; set NCCL_ROOT")
    endif()
  endif()
endmacro()

set(MPX_HAS_CUDA OFF)
if(MPX_WITH_CUDA STREQUAL "AUTO" AND CMAKE_CROSSCOMPILING)
  message(STATUS "CUDA is not used: a cross build needs MPX_WITH_CUDA=ON")
elseif(MPX_WITH_CUDA)
  mpx_find_cuda()
  if(NOT why_not)
    set(MPX_HAS_CUDA ON)
  elseif(MPX_WITH_CUDA STREQUAL "AUTO")
    message(STATUS "CUDA is not used: ${why_not}")
  else()
    message(FATAL_ERROR "MPX_WITH_CUDA is on, but ${why_not}")
  endif()
endif()

add_library(mpx_cuda_runtime INTERFACE)
if(MPX_HAS_CUDA)
  target_link_libraries(mpx_cuda_runtime INTERFACE CUDA::cudart_static)
  if(NOT architectures_given)
    # The last also has PTX, from which the driver compiles for newer GPUs.
    set(architectures 80-real 90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      set(architectures 80-real 90-real 100)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures" FORCE)
  endif()
  # CMake 3.25 does not know these.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

  add_library(mpx_cuda_headers INTERFACE)
  target_include_directories(mpx_cuda_headers SYSTEM INTERFACE
    ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
endif()

# Adds host code that calls CUDA to a target, or else the file ABSENT that stands in for it. The
# target does not link the runtime, so that the tests can give it another.
function(mpx_add_cuda_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" ABSENT "")
  if(MPX_HAS_CUDA)
    target_sources(${target} PRIVATE ${arg_UNPARSED_ARGUMENTS})
    target_link_libraries(${target} PRIVATE mpx_cuda_headers)
  else()
    target_sources(${target} PRIVATE ${arg_ABSENT})
  endif()
endfunction()

# Makes <owner>_kernels: the owner's kernels, with the runtime. Without CUDA it is empty. With
# MPX_WERROR a register spill is an error, as is local memory outside the WITH_STACK files.
function(mpx_add_kernels owner)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" WITH_STACK)
  set(target ${owner}_kernels)
  if(NOT MPX_HAS_CUDA)
    add_library(${target} INTERFACE)
    return()
  endif()
  add_library(${target} STATIC ${arg_UNPARSED_ARGUMENTS} ${arg_WITH_STACK})
  target_include_directories(${target} PRIVATE $<TARGET_PROPERTY:${owner},INCLUDE_DIRECTORIES>)
  target_link_libraries(${target} PUBLIC mpx_cuda_runtime)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
    CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON POSITION_INDEPENDENT_CODE ON
    EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${target} PRIVATE ${MPX_NVCC_FLAGS}
    $<$<BOOL:${MPX_WERROR}>:--Werror=all-warnings>)
  set_source_files_properties(${arg_UNPARSED_ARGUMENTS} PROPERTIES
    COMPILE_OPTIONS -Xptxas=--warn-on-local-memory-usage)
endfunction()
# These come after the user's flags, so that those cannot change the rounding.
set(MPX_NVCC_FLAGS --expt-relaxed-constexpr --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
  -Xptxas=--warn-on-spills)
