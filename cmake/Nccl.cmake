# Defines hp::nccl and hp::nccl_headers, and the option HP_WITH_NCCL, which is on if they are found.
# The copy that pip installs beside PyTorch comes first, because libtorch loads that one too.

find_package(CUDAToolkit 12 QUIET GLOBAL)
set(nccl_hints ${HP_TORCH_INCLUDE_DIR}/../../nvidia/nccl)
find_path(HP_NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints}/include ${CUDAToolkit_INCLUDE_DIRS})
find_library(HP_NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${nccl_hints}/lib ${CUDAToolkit_LIBRARY_DIR})

set(nccl_found OFF)
if(CUDAToolkit_FOUND AND HP_NCCL_INCLUDE_DIR AND HP_NCCL_LIBRARY)
  set(nccl_found ON)
endif()
option(HP_WITH_NCCL "Let GPU ranks communicate through NCCL" ${nccl_found})
if(NOT HP_WITH_NCCL)
  return()
elseif(NOT nccl_found)
  message(FATAL_ERROR "NCCL or the CUDA toolkit was not found. Add their prefixes to "
                      "CMAKE_PREFIX_PATH, or build with -DHP_WITH_NCCL=OFF.")
endif()

add_library(hp::nccl_headers INTERFACE IMPORTED)
target_include_directories(hp::nccl_headers INTERFACE ${HP_NCCL_INCLUDE_DIR}
                                                      ${CUDAToolkit_INCLUDE_DIRS})
add_library(hp::nccl INTERFACE IMPORTED)
target_link_libraries(hp::nccl INTERFACE hp::nccl_headers ${HP_NCCL_LIBRARY})
