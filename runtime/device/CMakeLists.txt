add_library(HPDevice STATIC Device.cpp)
target_link_libraries(HPDevice PUBLIC hp::torch)
