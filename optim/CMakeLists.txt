mpx_add_layer(optim
  src/adamw.cpp src/cohort.cpp src/optimizer.cpp src/options.cpp src/shard.cpp src/sharding.cpp
  src/step.cpp src/update.cpp
  src/checkpoint/directory.cpp src/checkpoint/file.cpp src/checkpoint/load.cpp
  src/checkpoint/manifest.cpp src/checkpoint/restorer.cpp src/checkpoint/safetensors.cpp
  src/checkpoint/save.cpp src/checkpoint/shard_file.cpp)
target_link_libraries(mpx_optim PUBLIC mpx_scaler PRIVATE mpx_xxhash)
mpx_optimize_lightly(src/checkpoint/manifest.cpp src/checkpoint/safetensors.cpp)
