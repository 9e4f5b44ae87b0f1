# Imported targets are visible only in the folder that finds them.
find_package(hwy CONFIG REQUIRED)

add_library(HPMhcSuite OBJECT Problem.cpp Suite.cpp)
target_link_libraries(HPMhcSuite PUBLIC HPMhcReference hwy::hwy GTest::gtest)

hp_unit_test(MhcTest SOURCES CpuTest.cpp ReferenceTest.cpp LIBRARIES HPMhcSuite HPCpuKernels)

# The CUDA kernels' own source, compiled as C++. That needs no nvcc, and lets clang-tidy see it.
set(kernels ${PROJECT_SOURCE_DIR}/kernels/mhc/cuda/Backward.cu
            ${PROJECT_SOURCE_DIR}/kernels/mhc/cuda/Forward.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fno-strict-aliasing)
add_library(HPMhcCudaSuite OBJECT CudaTest.cpp)
target_link_libraries(HPMhcCudaSuite PUBLIC GTest::gtest)
hp_unit_test(MhcEmulatedCudaTest
  SOURCES CudaEmulation.cpp ${kernels} LIBRARIES HPMhcCudaSuite HPMhcSuite)

# Without a GPU its tests are skipped.
if(TARGET HPMhcCuda)
  hp_unit_test(MhcCudaTest
    SOURCES CudaHardware.cpp LIBRARIES HPMhcCuda HPMhcCudaSuite HPMhcSuite CUDA::cudart_static)
  set_tests_properties(MhcCudaTest PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
endif()

# Only test/gpu/run.sh links it. This target is for clang-tidy.
add_library(HPMhcWithoutCpu OBJECT ${PROJECT_SOURCE_DIR}/test/gpu/WithoutCpu.cpp)
