hp_unit_test(VerifierTests SOURCES FaultsTest.cpp Oracle.cpp RandomPlansTest.cpp
             LIBRARIES HPSchedule HPVerify)
