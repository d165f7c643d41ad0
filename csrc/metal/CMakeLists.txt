# The Metal 4 backend. Off Apple, the same sources link against the stand-in in tests/metal_sim.
# The C++ compiler takes the .mm files, so nothing that links this needs another language.
file(GLOB sources CONFIGURE_DEPENDS *.mm *.cpp)
add_library(ferrule_metal STATIC ${sources})
set_target_properties(ferrule_metal PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(ferrule_metal PRIVATE -xobjective-c++ -fobjc-arc -fobjc-arc-exceptions
  -Wunguarded-availability)
target_link_libraries(ferrule_metal PRIVATE ferrule_core)

if(APPLE)
  # Without CoreGraphics, a process that has no window gets no default device.
  target_link_libraries(ferrule_metal PRIVATE
    "-framework Metal" "-framework Foundation" "-framework CoreGraphics")
else()
  enable_testing()
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/metal_sim metal_sim)
  target_compile_options(ferrule_metal PRIVATE -fobjc-runtime=objfw)
  target_link_libraries(ferrule_metal PRIVATE metal_sim)
endif()
