hp_unit_test(KernelsTest
  SOURCES AttentionTest.cpp CrossEntropyTest.cpp EmbeddingTest.cpp OptimizerTest.cpp
          ProductTest.cpp RandomTest.cpp RegistrationTest.cpp RmsNormTest.cpp ScatterRowsTest.cpp
  LIBRARIES HPKernels HPCpuKernels)
# These tests only call kernels, and compile in half the time unoptimised.
target_compile_options(KernelsTest PRIVATE -O0)

# The CUDA kernels' own source, compiled as C++. That needs no nvcc, and lets clang-tidy see it. In
# an executable that links it directly, it takes the place of HPCudaKernels.
find_package(hwy CONFIG REQUIRED)
set_source_files_properties(${HP_CUDA_SOURCES}
  PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fno-strict-aliasing)
add_library(HPEmulatedCudaKernels OBJECT cuda/Emulation.cpp ${HP_CUDA_SOURCES})
target_link_libraries(HPEmulatedCudaKernels PRIVATE hwy::hwy)

# The same condition as that of test/emulator, which is the GPU of this test.
if(HP_WITH_NCCL AND TARGET HPCudaKernels AND NOT HP_TORCH_CUDA_LIBRARY)
  hp_unit_test(CudaOpsTest SOURCES cuda/CudaOpsTest.cpp LIBRARIES HPEmulator HPEmulatedCudaKernels)
  target_compile_options(CudaOpsTest PRIVATE -O0)
  set_tests_properties(CudaOpsTest PROPERTIES ENVIRONMENT HP_EMULATED_DELAY=0)
endif()

# For `test/gpu/test_ops_cuda.py --device cpu`, and for clang-tidy.
add_library(hyperplan_ops MODULE EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/test/gpu/OpsLibrary.cpp)
target_link_libraries(hyperplan_ops PRIVATE HPKernels)
set_target_properties(hyperplan_ops PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
