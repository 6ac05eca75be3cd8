add_library(mpx_checkpoint_command OBJECT checkpoint_command.cpp)
mpx_configure(mpx_checkpoint_command)
target_include_directories(mpx_checkpoint_command INTERFACE .)
target_link_libraries(mpx_checkpoint_command PUBLIC mpx::mpx)

add_executable(mpx-checkpoint checkpoint.cpp)
mpx_configure(mpx-checkpoint)
target_link_libraries(mpx-checkpoint PRIVATE mpx_checkpoint_command)
