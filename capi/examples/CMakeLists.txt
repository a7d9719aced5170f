# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(evfab_examples C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
find_package(evfab 0.1 REQUIRED)

add_executable(pingpong pingpong.c)
add_executable(consumer consumer.c)
add_executable(event_builder event_builder.cpp)
target_link_libraries(consumer evfab::evfab)
target_link_libraries(event_builder evfab::evfab)
# This one needs no libevfab.so to run.
target_link_libraries(pingpong evfab::static)
