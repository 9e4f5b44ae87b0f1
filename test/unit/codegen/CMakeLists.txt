hp_unit_test(CodegenTests SOURCES CodegenTest.cpp Machines.cpp LIBRARIES HPCodegen hp::mlir_codegen)

find_program(HP_PTXAS ptxas HINTS ${CUDAToolkit_BIN_DIR} /usr/local/cuda/bin)
target_compile_definitions(CodegenTests PRIVATE HP_PTXAS="$<$<BOOL:${HP_PTXAS}>:${HP_PTXAS}>")
