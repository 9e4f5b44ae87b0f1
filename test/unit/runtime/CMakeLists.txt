hp_unit_test(RuntimeTest SOURCES BadInputTest.cpp DivisionTest.cpp ExecutorTest.cpp FilesTest.cpp
                                 SaveTest.cpp
             LIBRARIES HPTraining nlohmann_json::nlohmann_json)
# These tests start several ranks.
if(HP_WITH_UCC)
  hp_unit_test(PipelineTests SOURCES PipelineTest.cpp
               LIBRARIES HPTraining nlohmann_json::nlohmann_json)
endif()
