# A project of its own, which finds an installed mpx as any other would.
cmake_minimum_required(VERSION 3.25)
project(train CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(NOT TARGET mpx::mpx)
  find_package(mpx 0.1 REQUIRED)
endif()
add_executable(train flags.cpp main.cpp model.cpp text.cpp trainer.cpp)
target_link_libraries(train PRIVATE mpx::mpx)
