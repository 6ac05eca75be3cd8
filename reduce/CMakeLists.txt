mpx_add_layer(reduce)
set_source_files_properties(src/version.cpp PROPERTIES COMPILE_DEFINITIONS MPX_VERSION="${PROJECT_VERSION}")
mpx_simd_sources(src/host/lossless.cpp src/host/measure.cpp src/host/quantizer.cpp src/host/pass.cpp)
target_link_libraries(mpx_reduce PUBLIC mpx_highway PRIVATE mpx_xxhash nlohmann_json::nlohmann_json)

mpx_add_cuda_sources(mpx_reduce ABSENT src/cuda/absent.cpp
  src/cuda/events.cpp src/cuda/kernels.cpp src/cuda/nvtx.cpp src/cuda/queue.cpp
  src/cuda/runtime.cpp src/cuda/sum_planner.cpp)
mpx_add_kernels(mpx_reduce src/cuda/blocks.cu src/cuda/checksum.cu src/cuda/measure.cu src/cuda/move.cu
  src/cuda/sum.cu WITH_STACK src/cuda/compress.cu src/cuda/tree.cu)
target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_reduce_kernels>)
