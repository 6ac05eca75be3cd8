mpx_add_layer(comm)
target_link_libraries(mpx_comm PUBLIC mpx_reduce Threads::Threads PRIVATE mpx_xxhash)

mpx_add_cuda_sources(mpx_comm ABSENT src/device/cuda/absent.cpp src/peer/cuda/gpu.cpp
  src/transport/cuda/nccl_library.cpp src/transport/cuda/nccl_transport.cpp)
mpx_add_kernels(mpx_comm WITH_STACK src/peer/cuda/kernel.cu)
target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_comm_kernels>)
set_source_files_properties(src/transport/cuda/nccl_library.cpp PROPERTIES
  COMPILE_DEFINITIONS MPX_NCCL_AT_BUILD="${NCCL_LIBRARY}")
target_link_libraries(mpx_comm PUBLIC ${CMAKE_DL_LIBS})

# A wheel must load where there is no MPI, so it has the transport in a module of its own.
if(MPX_HAS_MPI AND NOT SKBUILD)
  target_sources(mpx_comm PRIVATE src/transport/mpi.cpp)
  foreach(target mpx_comm mpx)
    target_link_libraries(${target} PUBLIC MPI::MPI_C)
    target_compile_definitions(${target} PUBLIC ${MPX_MPI_DEFINITIONS})
  endforeach()
endif()

# For that module, which links mpx::mpx first. The transport is one of its own objects, so that what
# it needs comes from the library where that exports it, and only the few private parts from here.
if(MPX_HAS_MPI)
  add_library(mpx_mpi_transport STATIC EXCLUDE_FROM_ALL
    $<TARGET_OBJECTS:mpx_reduce> $<TARGET_OBJECTS:mpx_comm>)
  set_target_properties(mpx_mpi_transport PROPERTIES LINKER_LANGUAGE CXX)
  target_sources(mpx_mpi_transport INTERFACE src/transport/mpi.cpp)
  target_include_directories(mpx_mpi_transport INTERFACE $<TARGET_PROPERTY:mpx_comm,INCLUDE_DIRECTORIES>)
  target_compile_definitions(mpx_mpi_transport INTERFACE ${MPX_MPI_DEFINITIONS})
  target_link_libraries(mpx_mpi_transport INTERFACE MPI::MPI_C)
endif()
