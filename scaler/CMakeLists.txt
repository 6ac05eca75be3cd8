mpx_add_layer(scaler)
target_link_libraries(mpx_scaler PUBLIC mpx_comm)
