# The launchers run the package from its sources, with the python3 on PATH. They hand it the
# project's version, so that the number is written in one place.
foreach(command export tokenize)
  configure_file(launcher.py.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/hp-${command} @ONLY
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE
                     WORLD_READ WORLD_EXECUTE)
endforeach()

if(HP_BUILD_RUNTIME)
  # hyperplan/mhc/library.py looks for it in lib/, beside the tools' bin/.
  add_library(hyperplan_mhc MODULE MhcLibrary.cpp)
  target_link_libraries(hyperplan_mhc PRIVATE HPMhcOps)
  set_target_properties(hyperplan_mhc PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()
