add_library(HPMhcReference STATIC Reference.cpp)
# For its bfloat16.
target_link_libraries(HPMhcReference PRIVATE hwy::hwy)

add_library(HPMhcOps STATIC Operands.cpp Ops.cpp)
target_link_libraries(HPMhcOps
  PUBLIC hp::torch PRIVATE HPCpuKernels HPMhcReference OpenMP::OpenMP_CXX)

if(TARGET HPCudaKernels)
  target_link_libraries(HPMhcOps PRIVATE HPCudaKernels)
  target_compile_definitions(HPMhcOps PRIVATE HP_WITH_CUDA)
endif()
