mpx_add_layer(scaler
  src/device_amaxes.cpp src/fp8_scaler.cpp src/fp8_state.cpp src/grad_norm.cpp src/json.cpp
  src/json_writer.cpp src/loss_scaler.cpp src/norm.cpp src/open_step.cpp src/policy.cpp
  src/scaler_json.cpp src/scaler_state.cpp)
target_link_libraries(mpx_scaler PUBLIC mpx_comm PRIVATE nlohmann_json::nlohmann_json)
