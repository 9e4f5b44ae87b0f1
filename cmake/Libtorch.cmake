# Defines hp::torch. Point CMAKE_PREFIX_PATH at a conda environment, or at the `torch` folder of a
# pip installation. TorchConfig.cmake is not used: for a CUDA wheel it demands a CUDA toolkit.

find_path(HP_TORCH_INCLUDE_DIR ATen/core/Tensor.h REQUIRED)
find_library(HP_TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(HP_C10_LIBRARY c10 REQUIRED)

add_library(hp::torch INTERFACE IMPORTED)
target_include_directories(hp::torch INTERFACE ${HP_TORCH_INCLUDE_DIR})
target_link_libraries(hp::torch INTERFACE ${HP_TORCH_CPU_LIBRARY} ${HP_C10_LIBRARY})
