# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(run_log CXX)

set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
find_package(evfab 0.1 REQUIRED)
find_package(GTest REQUIRED)

add_executable(run_log_test run_log_test.cpp)
target_link_libraries(run_log_test evfab::evfab GTest::gtest_main)

enable_testing()
add_test(NAME run_log COMMAND run_log_test)
