# The placement algebra. The compiler and the runtime share it, so it uses neither MLIR nor libtorch.
add_library(HPPlacement STATIC Dimension.cpp Mesh.cpp Placement.cpp Redistribution.cpp Step.cpp)
