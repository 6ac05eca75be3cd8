mpx_add_layer(optim
  src/adamw.cpp src/cohort.cpp src/optimizer.cpp src/options.cpp src/residuals.cpp src/shard.cpp
  src/sharding.cpp src/state_access.cpp src/step.cpp src/step_clock.cpp src/step_reduction.cpp
  src/update.cpp
  src/checkpoint/directory.cpp src/checkpoint/file.cpp src/checkpoint/load.cpp
  src/checkpoint/manifest.cpp src/checkpoint/restorer.cpp src/checkpoint/safetensors.cpp
  src/checkpoint/save.cpp src/checkpoint/shard_file.cpp)
mpx_simd_sources(src/update.cpp)
target_link_libraries(mpx_optim PUBLIC mpx_scaler PRIVATE mpx_xxhash)

mpx_add_cuda_sources(mpx_optim ABSENT src/cuda/absent.cpp src/cuda/updater.cpp)
mpx_add_kernels(mpx_optim src/cuda/update.cu)
target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_optim_kernels>)

# For the bench: the reader of safetensors files, which the library does not export.
add_library(mpx_tensor_files STATIC EXCLUDE_FROM_ALL
  "$<FILTER:$<TARGET_OBJECTS:mpx_optim>,INCLUDE,/(file|safetensors)\\.cpp>"
  "$<FILTER:$<TARGET_OBJECTS:mpx_scaler>,INCLUDE,/json(_writer)?\\.cpp>")
set_target_properties(mpx_tensor_files PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(mpx_tensor_files INTERFACE internal)
