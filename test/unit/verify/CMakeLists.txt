hp_unit_test(verifier-test SOURCES FaultsTest.cpp Oracle.cpp RandomPlansTest.cpp
             LIBRARIES HPSchedule HPVerify)
