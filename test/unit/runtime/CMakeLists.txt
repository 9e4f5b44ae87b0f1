hp_unit_test(RuntimeTest SOURCES DivisionTest.cpp ExecutorTest.cpp FilesTest.cpp
             LIBRARIES HPTraining)
