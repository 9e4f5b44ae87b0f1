# Imported targets are visible only in the folder that finds them.
find_package(hwy CONFIG REQUIRED)

add_library(HPMhcSuite OBJECT Problem.cpp Suite.cpp)
target_link_libraries(HPMhcSuite PUBLIC HPMhcReference hwy::hwy GTest::gtest)

hp_unit_test(MhcTest SOURCES CpuTest.cpp ReferenceTest.cpp LIBRARIES HPMhcSuite HPCpuKernels)
