# A stand-in for Metal on x86-64 Linux. docs/metal.md describes it.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT CMAKE_CXX_COMPILER_VERSION MATCHES "^19\\.")
  message(FATAL_ERROR "The Metal stand-in needs -DCMAKE_CXX_COMPILER=clang++-19; see src/runtime.mm")
endif()
find_package(Python COMPONENTS Interpreter REQUIRED)

# GCC's Objective-C headers share a folder with headers that clang must not see, so link only objc/.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=include/objc
  OUTPUT_VARIABLE objc_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include)
file(CREATE_LINK ${objc_headers} ${CMAKE_CURRENT_BINARY_DIR}/include/objc SYMBOLIC)

# Compiled kernels are cached in this folder, which is emptied when a file in msl/ changes.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels)
set(compile_msl ${CMAKE_CURRENT_SOURCE_DIR}/msl/compile.py)
file(GLOB_RECURSE msl_files CONFIGURE_DEPENDS msl/*)
list(FILTER msl_files EXCLUDE REGEX __pycache__)
add_custom_command(OUTPUT ${kernels}/stdlib.pch DEPENDS ${msl_files}
  COMMAND ${Python_EXECUTABLE} ${compile_msl} ${CMAKE_CXX_COMPILER} ${kernels} --prepare)

file(GLOB sources CONFIGURE_DEPENDS src/*.mm src/*.cpp)
add_library(metal_sim STATIC ${sources} ${kernels}/stdlib.pch)
set_target_properties(metal_sim PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Sanitizers cannot follow the fibers' stack switches. The kernels are not instrumented either.
set_source_files_properties(src/threads.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O2")
target_include_directories(metal_sim SYSTEM PUBLIC include ${CMAKE_CURRENT_BINARY_DIR}/include)
target_include_directories(metal_sim SYSTEM PRIVATE include-metal4)
target_include_directories(metal_sim PRIVATE msl)
target_compile_options(metal_sim PUBLIC -fblocks PRIVATE -xobjective-c++ -fobjc-runtime=gcc -O1
  -Werror=protocol -Werror=incomplete-implementation)
target_compile_definitions(metal_sim PRIVATE
  METAL_SIM_PYTHON="${Python_EXECUTABLE}" METAL_SIM_COMPILE_SCRIPT="${compile_msl}"
  METAL_SIM_CLANG="${CMAKE_CXX_COMPILER}" METAL_SIM_CACHE="${kernels}")
target_link_libraries(metal_sim PUBLIC objc BlocksRuntime ${CMAKE_DL_LIBS})
target_link_options(metal_sim PUBLIC LINKER:--wrap=__objc_exec_class)

# What the backend sees as Apple's SDK.
option(METAL_SIM_WITHOUT_METAL4 "Give the backend only the headers of macOS 14" OFF)
set(sdk ${CMAKE_CURRENT_SOURCE_DIR}/include ${CMAKE_CURRENT_BINARY_DIR}/include)
if(NOT METAL_SIM_WITHOUT_METAL4)
  list(APPEND sdk ${CMAKE_CURRENT_SOURCE_DIR}/include-metal4)
endif()
set(METAL_SIM_SDK_INCLUDES ${sdk} PARENT_SCOPE)

option(METAL_SIM_COVERAGE "Count the lines of the backend that run" OFF)
function(metal_sim_link backend)
  target_include_directories(${backend} SYSTEM PRIVATE ${METAL_SIM_SDK_INCLUDES})
  target_compile_options(${backend} PRIVATE -fobjc-runtime=objfw)
  target_link_libraries(${backend} PRIVATE metal_sim)
  if(METAL_SIM_COVERAGE)
    target_compile_options(${backend} PRIVATE -fprofile-instr-generate -fcoverage-mapping -O1)
    target_link_options(${backend} INTERFACE -fprofile-instr-generate)
  endif()
endfunction()

add_executable(metal_workload native/workload.cpp)
target_compile_options(metal_workload PRIVATE -O0)
target_link_libraries(metal_workload PRIVATE ferrule_metal ferrule_core metal_sim)
foreach(path 4 classic)
  add_test(NAME metal_${path} COMMAND metal_workload ${path})
  add_test(NAME metal_${path}_cut COMMAND metal_workload ${path} 1e5)
endforeach()

add_executable(metal_violations EXCLUDE_FROM_ALL native/violations.mm)
target_compile_options(metal_violations PRIVATE -xobjective-c++ -fobjc-arc -fobjc-runtime=objfw)
target_include_directories(metal_violations SYSTEM PRIVATE include-metal4)
target_link_libraries(metal_violations PRIVATE metal_sim)
