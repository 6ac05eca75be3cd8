set(sources src/checkpoint.cpp src/communicator.cpp src/optimizer.cpp src/scaler.cpp src/types.cpp)
if(MPX_HAS_MPI AND NOT SKBUILD)
  list(APPEND sources src/mpi.cpp)
endif()
mpx_add_layer(capi ${sources})
target_link_libraries(mpx_capi PRIVATE mpx_optim)
target_include_directories(mpx_capi PRIVATE ${PROJECT_SOURCE_DIR}/include)
# These only pass arguments on.
mpx_optimize_lightly(${sources})

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(mpx PRIVATE "LINKER:--version-script=${exports}")
set_property(TARGET mpx APPEND PROPERTY LINK_DEPENDS ${exports})
