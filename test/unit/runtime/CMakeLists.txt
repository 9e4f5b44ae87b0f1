hp_unit_test(RuntimeTest SOURCES DivisionTest.cpp ExecutorTest.cpp FilesTest.cpp
             LIBRARIES HPTraining)
# These tests start several ranks.
if(HP_WITH_UCC)
  hp_unit_test(PipelineTests SOURCES PipelineTest.cpp
               LIBRARIES HPTraining nlohmann_json::nlohmann_json)
endif()
