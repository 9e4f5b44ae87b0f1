hp_unit_test(PlacementTests SOURCES PlacementTest.cpp RedistributionTest.cpp
             LIBRARIES HPPlacement HPPlanSchema)
