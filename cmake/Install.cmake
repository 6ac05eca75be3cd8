# The installed tree finds its own parts by relative paths, so it works from any prefix.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/mpx)
install(TARGETS mpx EXPORT mpx INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT mpx NAMESPACE mpx:: FILE mpxTargets.cmake DESTINATION ${package_dir})
set_target_properties(mpx PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
foreach(program mpx-bench mpx-checkpoint mpx-history mpx-kernel-bench)
  if(TARGET ${program})
    set_target_properties(${program} PROPERTIES
      INSTALL_RPATH "$ORIGIN/${bin_to_lib}" INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${program})
  endif()
endforeach()

configure_file(cmake/mpxConfig.cmake.in mpxConfig.cmake @ONLY)
# A program written against one release works with every later one.
write_basic_package_version_file(mpxConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/mpxConfig.cmake ${PROJECT_BINARY_DIR}/mpxConfigVersion.cmake
  DESTINATION ${package_dir})

# MPI libraries share no pkg-config name, so the file spells out the one that mpx was built with.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(pc_cflags "")
set(pc_libs "")
if(MPX_HAS_MPI)
  list(TRANSFORM MPI_C_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE pc_cflags)
  list(TRANSFORM MPX_MPI_DEFINITIONS PREPEND -D OUTPUT_VARIABLE pc_definitions)
  list(JOIN pc_definitions " " pc_definitions)
  list(JOIN pc_cflags " " pc_cflags)
  string(APPEND pc_cflags " ${pc_definitions}")
  list(JOIN MPI_C_LIBRARIES " " pc_libs)
endif()
configure_file(cmake/mpx.pc.in mpx.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/mpx.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
