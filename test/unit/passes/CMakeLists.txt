hp_unit_test(planning-test SOURCES PackingTest.cpp StridesTest.cpp UnitsTest.cpp
             LIBRARIES HPPlanning)
