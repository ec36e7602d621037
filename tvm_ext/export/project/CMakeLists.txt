# Build this folder for the example. In your own project:
#     add_subdirectory(THIS_FOLDER tvmx)
#     target_link_libraries(your_program PRIVATE tvmx::tvmx)
cmake_minimum_required(VERSION 3.14)
project(tvmx C)

# The library is the same for every model, so a project may add several exports.
if(NOT TARGET tvmx::tvmx)
  add_library(tvmx::tvmx SHARED IMPORTED GLOBAL)
  set_target_properties(tvmx::tvmx PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_SOURCE_DIR}/lib/libtvmx.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include")
endif()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example example.c)
  target_link_libraries(example PRIVATE tvmx::tvmx)
endif()
