# The compiler settings of every target in the project.
function(mpx_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # The numeric contract fixes each rounding, so nothing may be fused or reordered.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-fast-math
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
    $<$<BOOL:${MPX_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    POSITION_INDEPENDENT_CODE ON MPX_PRECOMPILED standard
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  if(MPX_SANITIZE)
    target_compile_options(${target} PRIVATE
      -fsanitize=${MPX_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${target} PRIVATE -fsanitize=${MPX_SANITIZE})
  endif()
endfunction()

# For sources that are compiled once for each SIMD target. Checking the scopes of their thousands of
# inlined temporaries would keep those in memory, and take the compiler many minutes.
function(mpx_simd_sources)
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # Each includes itself.
  if(MPX_SANITIZE MATCHES address)
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
  endif()
endfunction()

function(mpx_add_public_headers folder)
  target_include_directories(mpx PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${folder}>)
  install(DIRECTORY ${folder}/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()

# Makes the current folder the target mpx_<name>, and a part of the library. It sees the headers
# of the layers that it links and no others, so the build enforces the order of the folders.
# It compiles every file in src/, except those that need CUDA or MPI.
function(mpx_add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} src/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/cuda/|/mpi\\.cpp$")
  add_library(mpx_${name} OBJECT ${sources})
  mpx_configure(mpx_${name})
  target_include_directories(mpx_${name} PUBLIC include internal PRIVATE src)
  mpx_add_public_headers(include)
  target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_${name}>)
endfunction()
