# The schema alone, which the compiler also uses: it needs no libtorch.
add_custom_command(
  OUTPUT Plan_generated.h
  COMMAND flatbuffers::flatc --cpp --cpp-std c++17 --scoped-enums --gen-object-api
          -o ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/Plan.fbs
  DEPENDS Plan.fbs)
# The schema as data, for Structure.cpp.
add_custom_command(
  OUTPUT embedded/Plan_bfbs_generated.h
  COMMAND flatbuffers::flatc --cpp --bfbs-gen-embed
          -o ${CMAKE_CURRENT_BINARY_DIR}/embedded ${CMAKE_CURRENT_SOURCE_DIR}/Plan.fbs
  DEPENDS Plan.fbs)
add_library(HPPlanSchema STATIC Schema.cpp Plan_generated.h embedded/Plan_bfbs_generated.h)
target_link_libraries(HPPlanSchema PUBLIC HPPlacement flatbuffers::flatbuffers)
