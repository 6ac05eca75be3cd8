mpx_add_layer(optim)
mpx_simd_sources(src/kernels/update.cpp)
target_link_libraries(mpx_optim PUBLIC mpx_scaler PRIVATE mpx_xxhash)

mpx_add_cuda_sources(mpx_optim ABSENT src/kernels/cuda/absent.cpp src/kernels/cuda/updater.cpp)
mpx_add_kernels(mpx_optim src/kernels/cuda/decide.cu src/kernels/cuda/powers.cu
  src/kernels/cuda/update.cu)
target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_optim_kernels>)

# For the bench: the reader of safetensors files, which the library does not export.
if(MPX_BUILD_BENCH)
  add_library(mpx_tensor_files STATIC EXCLUDE_FROM_ALL
    "$<FILTER:$<TARGET_OBJECTS:mpx_optim>,INCLUDE,/(file|safetensors)\\.cpp>"
    "$<FILTER:$<TARGET_OBJECTS:mpx_reduce>,INCLUDE,/json(_writer)?\\.cpp>")
  set_target_properties(mpx_tensor_files PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(mpx_tensor_files INTERFACE internal)
endif()
