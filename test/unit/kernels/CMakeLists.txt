hp_unit_test(KernelsTest
  SOURCES AttentionTest.cpp CrossEntropyTest.cpp EmbeddingTest.cpp OptimizerTest.cpp
          RandomTest.cpp RegistrationTest.cpp RmsNormTest.cpp ScatterRowsTest.cpp
  LIBRARIES HPKernels HPCpuKernels)
# These tests only call kernels, and compile in half the time unoptimised.
target_compile_options(KernelsTest PRIVATE -O0)
