hp_unit_test(RulesTests SOURCES StrategyTest.cpp LIBRARIES HPRules)

# The numeric tests in test/python/rules ask this program for the strategies of each call.
add_executable(hp-rule-probe Probe.cpp)
target_link_libraries(hp-rule-probe PRIVATE HPRules nlohmann_json::nlohmann_json)
