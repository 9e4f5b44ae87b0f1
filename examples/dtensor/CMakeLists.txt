add_executable(dtensor-example Main.cpp)
target_link_libraries(dtensor-example PRIVATE HPRuntime)
