# It reads only the plan, and shares no code with the passes that it checks.
add_library(HPVerify STATIC Accesses.cpp Buffers.cpp Communication.cpp Program.cpp Verifier.cpp)
target_link_libraries(HPVerify PUBLIC HPPlanSchema)
