find_program(HP_LIT lit REQUIRED)
find_program(HP_FILECHECK FileCheck HINTS ${LLVM_INSTALL_PREFIX}/libexec/llvm
             ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
cmake_path(GET HP_FILECHECK PARENT_PATH HP_LLVM_TEST_TOOLS)

configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_test(NAME lit COMMAND ${HP_LIT} --verbose ${CMAKE_CURRENT_BINARY_DIR})
