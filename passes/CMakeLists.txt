add_subdirectory(sharding/rules)
