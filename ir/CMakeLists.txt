add_subdirectory(placement)
if(HP_BUILD_COMPILER)
  add_subdirectory(dialect)
endif()
