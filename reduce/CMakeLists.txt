mpx_add_layer(reduce
  src/arguments.cpp src/blocks.cpp src/dtype.cpp src/extents.cpp src/host_kernels.cpp src/local.cpp
  src/measure.cpp src/names.cpp src/op.cpp src/quantizer.cpp src/result.cpp src/step.cpp
  src/tree.cpp)
target_link_libraries(mpx_reduce PUBLIC mpx_highway)
