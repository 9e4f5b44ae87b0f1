hp_unit_test(CommTests SOURCES CommTest.cpp LIBRARIES HPComm)
target_compile_definitions(CommTests PRIVATE $<$<BOOL:${HP_WITH_UCC}>:HP_WITH_UCC>)
