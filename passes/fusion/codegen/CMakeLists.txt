add_library(HPCodegen STATIC
  Backend.cpp CompileKernels.cpp Link.cpp MapToCpu.cpp MapToCuda.cpp Nests.cpp Row.cpp Writer.cpp)
target_link_libraries(HPCodegen PUBLIC HPFormulas PRIVATE hp::mlir_codegen)
