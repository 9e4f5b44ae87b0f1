hp_unit_test(RuntimeTest SOURCES BadInputTest.cpp DivisionTest.cpp ExecutorTest.cpp FilesTest.cpp
                                 FusedTest.cpp SaveTest.cpp
             LIBRARIES HPTraining nlohmann_json::nlohmann_json)
# FusedTest.cpp stands in for a system that forbids executable memory, and for CUDA's driver.
target_link_options(RuntimeTest PRIVATE LINKER:--wrap=mprotect,--wrap=dlopen,--wrap=dlsym)
# These tests start several ranks.
if(HP_WITH_UCC)
  hp_unit_test(PipelineTests SOURCES PipelineTest.cpp
               LIBRARIES HPTraining nlohmann_json::nlohmann_json)
endif()
