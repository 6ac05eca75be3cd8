set(sources src/boundary.cpp src/checkpoint.cpp src/communicator.cpp src/names.cpp src/optimizer.cpp
  src/results.cpp src/scaler.cpp src/transport.cpp)
if(MPX_HAS_MPI AND NOT SKBUILD)
  list(APPEND sources src/mpi.cpp)
endif()
mpx_add_layer(capi ${sources})
target_link_libraries(mpx_capi PRIVATE mpx_optim)
