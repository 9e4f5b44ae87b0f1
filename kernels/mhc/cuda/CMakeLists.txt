# Defines HPMhcCuda if nvcc is found. The flags lie in a file because test/gpu/run.sh builds without
# CMake. They make a register spill a warning, which fails CI.
find_package(CUDAToolkit 12 QUIET GLOBAL)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "There is no nvcc 12 or later, so the mHC kernels are built for the CPU alone")
  return()
endif()

add_library(HPMhcCuda STATIC)
set_target_properties(HPMhcCuda PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(HPMhcCuda PRIVATE CUDA::cudart_static)
foreach(name Backward Forward)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER}
            --options-file ${CMAKE_CURRENT_SOURCE_DIR}/nvcc.flags -I${PROJECT_SOURCE_DIR}
            -MMD -MF ${name}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu -o ${name}.o
    DEPENDS ${name}.cu nvcc.flags
    DEPFILE ${name}.d
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
  target_sources(HPMhcCuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
endforeach()
