find_package(CLI11 2 CONFIG REQUIRED)

add_executable(hp-run Main.cpp)
target_link_libraries(hp-run PRIVATE HPTraining CLI11::CLI11)
