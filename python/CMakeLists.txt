# The package is assembled in <build>/python, where the tests import it, and installed into a wheel.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
mpx_need(Python_FOUND "Python 3.10 or later with its headers" python3-dev python3-devel python)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/mpx)
function(mpx_add_python_module name)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NB_DOMAIN mpx ${ARGN})
  mpx_configure(${name})
  target_link_libraries(${name} PRIVATE mpx::mpx)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}
    INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON MPX_PRECOMPILED "")
  install(TARGETS ${name} DESTINATION mpx COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

mpx_add_python_module(_core
  src/calls.cpp src/communicator.cpp src/diagnostics.cpp src/local_adamw.cpp src/module.cpp
  src/training.cpp)
target_link_libraries(_core PRIVATE mpx_commands)
set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

if(MPX_HAS_MPI)
  mpx_add_python_module(_mpi src/mpi.cpp)
  target_link_libraries(_mpi PRIVATE mpx_mpi_transport)
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/mpx mpx/*)
file(MAKE_DIRECTORY ${package})
foreach(source ${sources})
  if(NOT source STREQUAL __pycache__)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/mpx/${source} ${package}/${source} SYMBOLIC)
  endif()
endforeach()

# As in an installed package, PyTorch finds the backend through the entry point of pyproject.toml.
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml entry_point REGEX "^mpx = ")
string(REPLACE "\"" "" entry_point "${entry_point}")
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/mpx_collectives-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA "Name: mpx-collectives\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch.distributed.backends]\n${entry_point}\n")

if(SKBUILD)
  # A wheel has no links, so each library goes in once, under the name that the loader looks for.
  set_target_properties(mpx PROPERTIES VERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH $ORIGIN)
  install(TARGETS mpx LIBRARY DESTINATION mpx COMPONENT python NAMELINK_SKIP)
  get_target_property(highway_type hwy::hwy TYPE)
  if(highway_type STREQUAL SHARED_LIBRARY)
    install(FILES $<TARGET_FILE:hwy::hwy> RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>
      DESTINATION mpx COMPONENT python)
  endif()
endif()
