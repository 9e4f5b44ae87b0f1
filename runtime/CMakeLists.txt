add_subdirectory(plan)
if(NOT HP_BUILD_RUNTIME)
  return()
endif()
add_subdirectory(device)
add_subdirectory(comm)

# Starts ranks, loads a plan and runs its steps. Its public API is in dtensor/.
add_library(HPRuntime STATIC
  Text.cpp
  dtensor/Agreement.cpp dtensor/Autograd.cpp dtensor/Batch.cpp dtensor/DTensor.cpp
  dtensor/DeviceMesh.cpp dtensor/Launch.cpp dtensor/Model.cpp dtensor/Movement.cpp
  dtensor/Placement.cpp
  executor/BoundCall.cpp executor/Executor.cpp executor/Feed.cpp executor/Links.cpp
  executor/PlacedCall.cpp executor/Values.cpp
  io/File.cpp io/Safetensors.cpp
  launch/Cores.cpp launch/Launcher.cpp launch/Listener.cpp launch/Membership.cpp
  launch/Seat.cpp launch/Store.cpp
  memory/Allocator.cpp memory/Arena.cpp memory/Pages.cpp
  plan/Check.cpp plan/FrameUse.cpp plan/LoadedPlan.cpp
  state/Shard.cpp state/State.cpp state/Weights.cpp)
target_link_libraries(HPRuntime PUBLIC HPComm HPKernels HPPlanSchema
                                PRIVATE nlohmann_json::nlohmann_json)

# What hp-run adds: data, traces and the training loop.
add_library(HPTraining STATIC
  data/Dataset.cpp data/Shuffle.cpp
  trace/ClockOffset.cpp trace/Trace.cpp trace/TraceFile.cpp
  train/Job.cpp train/Progress.cpp train/Schedule.cpp train/Training.cpp)
target_link_libraries(HPTraining PUBLIC HPRuntime PRIVATE nlohmann_json::nlohmann_json)
