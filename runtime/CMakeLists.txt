add_subdirectory(plan)
if(NOT HP_BUILD_RUNTIME)
  return()
endif()
add_subdirectory(comm)

# Loads a plan and runs its steps on one rank.
add_library(HPRuntime STATIC
  Text.cpp
  executor/BoundCall.cpp executor/Executor.cpp executor/PlacedCall.cpp executor/Values.cpp
  io/File.cpp io/Safetensors.cpp
  memory/Allocator.cpp memory/Pages.cpp
  plan/Check.cpp plan/LoadedPlan.cpp
  state/Shard.cpp state/State.cpp state/Weights.cpp)
target_link_libraries(HPRuntime PUBLIC HPComm HPKernels HPPlanSchema
                                PRIVATE nlohmann_json::nlohmann_json)

# What hp-run adds: data, processes and the training loop.
add_library(HPTraining STATIC
  data/Dataset.cpp data/Shuffle.cpp
  launch/Cores.cpp launch/Launcher.cpp launch/Listener.cpp launch/Seat.cpp launch/Store.cpp
  train/Job.cpp train/Progress.cpp train/Schedule.cpp train/Training.cpp)
target_link_libraries(HPTraining PUBLIC HPRuntime PRIVATE nlohmann_json::nlohmann_json)
