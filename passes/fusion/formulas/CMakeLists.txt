add_library(HPFormulas STATIC Elementary.cpp Formulas.cpp Random.cpp Table.cpp Term.cpp)
target_link_libraries(HPFormulas
  PUBLIC HPDialect
  PRIVATE MLIRArithDialect MLIRMathDialect MLIRSCFDialect MLIRVectorDialect)
