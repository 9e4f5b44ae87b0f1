hp_unit_test(PlanningTests SOURCES PackingTest.cpp StridesTest.cpp UnitsTest.cpp
             LIBRARIES HPPlanning)
