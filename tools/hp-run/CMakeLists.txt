find_package(CLI11 2 CONFIG REQUIRED)

# The tests link it a second time, with an emulated GPU.
add_library(HPRunMain OBJECT Main.cpp)
target_link_libraries(HPRunMain PUBLIC HPTraining PRIVATE CLI11::CLI11)

add_executable(hp-run)
target_link_libraries(hp-run PRIVATE HPRunMain)
