# Sharding rules. Plain C++, so that they are quick to build and to test.
add_library(HPRules STATIC
  Indexing.cpp Layers.cpp Pointwise.cpp Reductions.cpp RuleBuilder.cpp Shapes.cpp Strategy.cpp
  Table.cpp)
target_link_libraries(HPRules PUBLIC HPPlacement)
