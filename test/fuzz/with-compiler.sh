#!/usr/bin/env bash
# with-compiler.sh WANTED USUAL ARGUMENT...: runs one compiler in the place of another. CMake has
# one C++ compiler for a whole project, but lets a target put a launcher before it.
exec $(command -v ccache) "$1" "${@:3}"
