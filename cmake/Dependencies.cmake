# Everything comes from the system's packages. Nothing is downloaded.
find_package(Threads REQUIRED)

function(mpx_need found library debian fedora conda)
  if(NOT ${found})
    message(FATAL_ERROR "mpx needs ${library}. Install ${debian} on Debian or Ubuntu, ${fedora} on "
      "Fedora or RHEL, or ${conda} from conda-forge. If it is elsewhere, set CMAKE_PREFIX_PATH.")
  endif()
endfunction()

find_package(hwy 1.0.3 CONFIG QUIET)
mpx_need(hwy_FOUND "Highway 1.0.3 or later" libhwy-dev highway-devel libhwy)
add_library(mpx_highway INTERFACE)
target_link_libraries(mpx_highway INTERFACE hwy::hwy)
# The kernels keep vectors in structs, which the sizeless vectors of SVE do not allow. Processors
# with SSSE3 but no SSE4 are too rare to justify a fifth of the kernels' build time.
target_compile_definitions(mpx_highway INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

find_path(XXHASH_INCLUDE_DIR xxhash.h)
mpx_need(XXHASH_INCLUDE_DIR xxHash libxxhash-dev xxhash-devel xxhash)
add_library(mpx_xxhash INTERFACE)
target_include_directories(mpx_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(mpx_xxhash INTERFACE XXH_INLINE_ALL)

find_package(nlohmann_json 3.11 CONFIG QUIET)
mpx_need(nlohmann_json_FOUND "nlohmann/json 3.11 or later" nlohmann-json3-dev json-devel nlohmann_json)

set(MPX_HAS_MPI OFF)
if(MPX_WITH_MPI STREQUAL "AUTO")
  find_package(MPI 3.0 COMPONENTS C)
  set(MPX_HAS_MPI ${MPI_C_FOUND})
elseif(MPX_WITH_MPI)
  find_package(MPI 3.0 COMPONENTS C)
  mpx_need(MPI_C_FOUND "MPI 3.0 or later" libopenmpi-dev openmpi-devel openmpi)
  set(MPX_HAS_MPI ON)
endif()
# Without these, mpi.h declares the removed C++ bindings, which MPI::MPI_C does not link.
set(MPX_MPI_DEFINITIONS OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
