add_library(HPComm STATIC Arithmetic.cpp Backend.cpp Overlap.cpp Parts.cpp Redistributor.cpp
                          Rendezvous.cpp Waiting.cpp World.cpp)
target_link_libraries(HPComm PUBLIC HPDevice HPPlacement)
# For `omp simd` alone, which vectorises loops whose result may be an operand. It starts no threads.
set_source_files_properties(Arithmetic.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

if(HP_WITH_UCC)
  find_package(ucc CONFIG)
  if(NOT ucc_FOUND)
    message(FATAL_ERROR "UCC was not found. Add its prefix to CMAKE_PREFIX_PATH, or build for "
                        "one CPU rank only with -DHP_WITH_UCC=OFF.")
  endif()
  target_sources(HPComm PRIVATE UccCommunicator.cpp UccContext.cpp)
  target_compile_definitions(HPComm PRIVATE HP_WITH_UCC)
  target_link_libraries(HPComm PRIVATE ucc::ucc)
endif()

if(HP_WITH_NCCL)
  target_sources(HPComm PRIVATE NcclCommunicator.cpp NcclContext.cpp NcclWatchdog.cpp)
  target_compile_definitions(HPComm PRIVATE HP_WITH_NCCL)
  target_link_libraries(HPComm PRIVATE hp::nccl)
endif()
