# A user's project. It has no C, and asks for no standard.
cmake_minimum_required(VERSION 3.25)
project(user CXX)
find_package(mpx 0.1 REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE mpx::mpx)
