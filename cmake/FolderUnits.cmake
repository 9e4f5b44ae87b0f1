# Most of a source's time in the compiler, and in clang-tidy, goes into the headers of MLIR, ATen or
# GoogleTest. So a target's sources in one folder are compiled together, as one translation unit,
# and their private names must differ. A source with flags of its own stays apart, and so do those
# of a target that sets UNITY_BUILD to OFF.

function(hp_join_sources target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(home ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "^[^$]*\\.cpp$")
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${home})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    # By this name, clang's static analyser knows to look into the included sources.
    set_source_files_properties(${source} TARGET_DIRECTORY ${target}
      PROPERTIES UNITY_GROUP UnifiedSource_${name})
  endforeach()
endfunction()

# Does that for the targets of `folder`, and of those below it.
function(hp_compile_by_folder folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    get_property(has_chosen TARGET ${target} PROPERTY UNITY_BUILD SET)
    if(NOT has_chosen AND NOT type MATCHES "UTILITY|INTERFACE")
      hp_join_sources(${target})
    endif()
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    hp_compile_by_folder(${child})
  endforeach()
endfunction()
