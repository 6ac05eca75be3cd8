mpx_add_layer(reduce
  src/arguments.cpp src/blocks.cpp src/compress.cpp src/device.cpp src/device_status.cpp
  src/dtype.cpp src/error.cpp src/extents.cpp src/host_blocks.cpp src/host_kernels.cpp
  src/interrupt.cpp src/local.cpp src/measure.cpp src/names.cpp src/op.cpp src/pending.cpp src/place.cpp
  src/quantizer.cpp src/ranges.cpp src/result.cpp src/step.cpp src/tree.cpp src/version.cpp)
set_source_files_properties(src/version.cpp PROPERTIES COMPILE_DEFINITIONS MPX_VERSION="${PROJECT_VERSION}")
mpx_simd_sources(src/measure.cpp src/quantizer.cpp src/step.cpp)
target_link_libraries(mpx_reduce PUBLIC mpx_highway)

mpx_add_cuda_sources(mpx_reduce ABSENT src/cuda/absent.cpp
  src/cuda/events.cpp src/cuda/kernels.cpp src/cuda/queue.cpp src/cuda/runtime.cpp
  src/cuda/sum_planner.cpp)
mpx_add_kernels(mpx_reduce src/cuda/blocks.cu src/cuda/measure.cu src/cuda/move.cu src/cuda/sum.cu
  WITH_STACK src/cuda/compress.cu src/cuda/tree.cu)
target_link_libraries(mpx PRIVATE $<BUILD_INTERFACE:mpx_reduce_kernels>)
