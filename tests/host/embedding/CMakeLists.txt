# An application around three build folders, which the test puts beside this file.
cmake_minimum_required(VERSION 3.16)
project(application LANGUAGES C)

add_subdirectory(build)
add_subdirectory(encoder)
add_subdirectory(text_decoder)

add_library(both SHARED both.c)
target_link_libraries(both PUBLIC encoder text_decoder)
add_executable(serve serve.c)
target_link_libraries(serve PRIVATE both)

add_executable(released released.c)
target_link_libraries(released PRIVATE model)
