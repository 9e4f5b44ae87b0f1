# These tests start several ranks.
if(HP_WITH_UCC)
  hp_unit_test(DTensorTests SOURCES DTensorTest.cpp ModelTest.cpp LIBRARIES HPRuntime)
endif()
