# Imported targets are visible only in the folder that finds them.
find_package(hwy CONFIG REQUIRED)

add_library(HPMhcSuite OBJECT Problem.cpp Suite.cpp)
target_link_libraries(HPMhcSuite PUBLIC HPMhcReference hwy::hwy GTest::gtest)

hp_unit_test(MhcTest SOURCES CpuTest.cpp ReferenceTest.cpp LIBRARIES HPMhcSuite HPCpuKernels)

add_library(HPMhcCudaSuite OBJECT CudaTest.cpp)
target_link_libraries(HPMhcCudaSuite PUBLIC GTest::gtest)
hp_unit_test(MhcEmulatedCudaTest
  SOURCES CudaEmulated.cpp LIBRARIES HPEmulatedCudaKernels HPMhcCudaSuite HPMhcSuite)

# Without a GPU its tests are skipped.
if(TARGET HPCudaKernels)
  hp_unit_test(MhcCudaTest
    SOURCES CudaHardware.cpp LIBRARIES HPCudaKernels HPMhcCudaSuite HPMhcSuite CUDA::cudart_static)
  set_tests_properties(MhcCudaTest PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
endif()

# Only test/gpu/run.sh links it. This target is for clang-tidy.
add_library(HPHighwayAlone OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/test/gpu/Highway.cpp)
target_link_libraries(HPHighwayAlone PRIVATE hwy::hwy)
