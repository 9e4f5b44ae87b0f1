# Defines hp::torch. Point CMAKE_PREFIX_PATH at a conda environment, or at the `torch` folder of a
# pip installation. TorchConfig.cmake is not used: for a CUDA wheel it demands a CUDA toolkit.

find_path(HP_TORCH_INCLUDE_DIR ATen/core/Tensor.h REQUIRED)
find_library(HP_TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(HP_C10_LIBRARY c10 REQUIRED)

add_library(hp::torch INTERFACE IMPORTED)
target_include_directories(hp::torch INTERFACE ${HP_TORCH_INCLUDE_DIR})
target_link_libraries(hp::torch INTERFACE ${HP_TORCH_CPU_LIBRARY} ${HP_C10_LIBRARY})

# We name none of its symbols: being loaded, it registers its kernels and its streams.
get_filename_component(torch_folder ${HP_TORCH_CPU_LIBRARY} DIRECTORY)
find_library(HP_TORCH_CUDA_LIBRARY torch_cuda PATHS ${torch_folder} NO_DEFAULT_PATH)
if(HP_TORCH_CUDA_LIBRARY)
  # cuDNN compiles attention with NVRTC, which finds a wheel's built-ins only if they are loaded.
  file(GLOB builtins ${torch_folder}/../../nvidia/*/lib/libnvrtc-builtins.so.*)
  foreach(library IN LISTS HP_TORCH_CUDA_LIBRARY builtins)
    get_filename_component(folder ${library} DIRECTORY)
    target_link_libraries(hp::torch INTERFACE
      "-Wl,-rpath,${folder},--push-state,--no-as-needed,${library},--pop-state")
  endforeach()
endif()
