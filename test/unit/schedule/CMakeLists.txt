hp_unit_test(ScheduleTests SOURCES PlannerTest.cpp TransfersTest.cpp LIBRARIES HPSchedule)
