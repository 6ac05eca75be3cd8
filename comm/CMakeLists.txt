mpx_add_layer(comm
  src/agreement.cpp src/arena.cpp src/butterfly.cpp src/call.cpp src/communicator.cpp
  src/control.cpp src/data_path.cpp src/descriptor.cpp src/device_link.cpp src/direct.cpp
  src/doubling.cpp src/engine.cpp src/error_feedback.cpp src/layout.cpp src/link.cpp src/monitor.cpp
  src/neighbours.cpp src/options.cpp src/parcel.cpp src/payload.cpp src/roster.cpp
  src/settings.cpp src/setup.cpp src/shared_file.cpp src/shm_mailbox.cpp src/shm_opening.cpp
  src/signature.cpp src/transport.cpp src/transport_mailbox.cpp src/transport_opening.cpp
  src/watchdog.cpp src/wire.cpp src/withdrawal.cpp src/worker.cpp)
target_link_libraries(mpx_comm PUBLIC mpx_reduce Threads::Threads PRIVATE mpx_xxhash)

mpx_add_cuda_sources(mpx_comm ABSENT src/cuda/absent.cpp
  src/cuda/nccl.cpp src/cuda/nccl_transport.cpp)
set_source_files_properties(src/cuda/nccl.cpp PROPERTIES
  COMPILE_DEFINITIONS MPX_NCCL_AT_BUILD="${NCCL_LIBRARY}")
target_link_libraries(mpx_comm PUBLIC ${CMAKE_DL_LIBS})

# A wheel must load where there is no MPI, so it has the transport in a module of its own.
if(MPX_HAS_MPI AND NOT SKBUILD)
  target_sources(mpx_comm PRIVATE src/mpi_transport.cpp)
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
  target_sources(mpx_mpi_transport INTERFACE src/mpi_transport.cpp)
  target_include_directories(mpx_mpi_transport INTERFACE $<TARGET_PROPERTY:mpx_comm,INCLUDE_DIRECTORIES>)
  target_compile_definitions(mpx_mpi_transport INTERFACE ${MPX_MPI_DEFINITIONS})
  target_link_libraries(mpx_mpi_transport INTERFACE MPI::MPI_C)
endif()
