# The Metal backend. Off Apple, the same sources link against the stand-in in tests/metal_sim.
# The C++ compiler takes the .mm files, so nothing that links this needs another language.
include(CheckCXXSourceCompiles)

if(NOT APPLE)
  enable_testing()
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/metal_sim metal_sim)
  set(CMAKE_REQUIRED_INCLUDES ${METAL_SIM_SDK_INCLUDES})
endif()

# Whether the SDK declares `name`. The answer is not kept, since Xcode may be updated.
function(sdk_declares name result)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CMAKE_REQUIRED_FLAGS "-xobjective-c++ -fblocks -w")
  unset(${result} CACHE)
  check_cxx_source_compiles("#import <Metal/Metal.h>\nint value = ${name};" ${result})
endfunction()
sdk_declares(MTLLanguageVersion3_1 FERRULE_SDK_HAS_METAL3_1)
sdk_declares(MTLLanguageVersion4_0 FERRULE_SDK_HAS_METAL4)
if(NOT FERRULE_SDK_HAS_METAL3_1)
  message(WARNING "This SDK is older than macOS 14's, so ferrule is built without Metal")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.mm *.cpp classic/*.mm)
add_library(ferrule_metal STATIC ${sources})
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP macos14)
if(FERRULE_SDK_HAS_METAL4)
  file(GLOB sources CONFIGURE_DEPENDS metal4/*.mm)
  target_sources(ferrule_metal PRIVATE ${sources})
  # A translation unit has one anonymous namespace, which can have only one availability.
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP macos26)
else()
  message(STATUS "This SDK is older than macOS 26's, so only classic Metal is built")
  target_compile_definitions(ferrule_metal PRIVATE FERRULE_WITHOUT_METAL4)
endif()
set_target_properties(ferrule_metal PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(ferrule_metal PRIVATE -xobjective-c++ -fobjc-arc -fobjc-arc-exceptions
  -Wunguarded-availability)
target_link_libraries(ferrule_metal PRIVATE ferrule_core)
target_link_libraries(ferrule INTERFACE ferrule_metal)
target_compile_definitions(ferrule INTERFACE FERRULE_WITH_METAL)

if(APPLE)
  # Without CoreGraphics, a process that has no window gets no default device.
  target_link_libraries(ferrule_metal PRIVATE "-framework Metal" "-framework Foundation"
    "-framework CoreGraphics" "-framework CoreFoundation" "-framework IOKit")
else()
  metal_sim_link(ferrule_metal)
endif()
