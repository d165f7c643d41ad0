# benchmarks/dispatch.py runs both of these.
find_package(benchmark REQUIRED)
add_executable(encode_benchmarks encode.cpp)
target_link_libraries(encode_benchmarks PRIVATE ferrule benchmark::benchmark)

nanobind_add_module(unwrap NOMINSIZE NB_SUPPRESS_WARNINGS unwrap.cpp)
