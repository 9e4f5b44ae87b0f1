find_package(benchmark REQUIRED)

add_executable(KernelsBench KernelsBench.cpp)
target_link_libraries(KernelsBench PRIVATE HPKernels benchmark::benchmark)
set_target_properties(KernelsBench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
