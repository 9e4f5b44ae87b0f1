# Plain C++: quick to build and to test.
add_library(HPSchedule STATIC
  Body.cpp
  FixedOrders.cpp
  GreedyOrder.cpp
  Partition.cpp
  Planner.cpp
  Simulation.cpp
  Timeline.cpp
  Transfers.cpp
  Transposition.cpp)
