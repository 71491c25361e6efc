# The targets are qsample::shared, qsample::static, qsample-run, and qsample-NAME for each of examples/NAME.c.
cmake_minimum_required(VERSION 3.21)
project(qsample C)

option(QSAMPLE_WITH_ONNXRUNTIME "Run other targets' graphs too, with ONNX Runtime" OFF)
option(QSAMPLE_BUILD_DEPENDENCIES "Download and build cJSON, PCRE2, utf8proc and xxHash" ${CMAKE_CROSSCOMPILING})
option(QSAMPLE_BUILD_PROGRAMS "Build qsample-run and the examples" ${PROJECT_IS_TOP_LEVEL})
option(QSAMPLE_INSTALL "Install the header, the libraries and qsample-run" ${PROJECT_IS_TOP_LEVEL})
option(QSAMPLE_STRICT "Treat the compiler's warnings as errors" OFF)

if(MSVC OR NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
    message(FATAL_ERROR "qsample's kernels need GCC or Clang. On Windows, build with MinGW-w64 or Zig. "
                        "A program that is built with MSVC can then use the DLL.")
endif()
if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
    message(FATAL_ERROR "qsample needs a 64-bit target, such as x86-64 or arm64.")
endif()
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release) # in this folder only, so a project that adds it keeps its own
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

include(cmake/dependencies.cmake)

# How all of qsample's own code is compiled.
add_library(qsample_settings INTERFACE)
target_include_directories(qsample_settings INTERFACE include src)
target_compile_definitions(qsample_settings INTERFACE _GNU_SOURCE EXPORTED=) # only qsample.h's functions are exported
target_compile_options(qsample_settings INTERFACE -std=gnu11 -Wall -Wextra $<$<BOOL:${QSAMPLE_STRICT}>:-Werror>
                       -ffp-contract=off -fno-fast-math -fno-math-errno) # the same bits on every machine

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/kernels/*.c)
file(GLOB_RECURSE onnxruntime_sources CONFIGURE_DEPENDS src/backends/onnxruntime/*.c src/kernels/hosts/onnxruntime.c)
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(REMOVE_ITEM library_sources ${kernel_sources} ${onnxruntime_sources})
list(REMOVE_ITEM kernel_sources ${onnxruntime_sources})

add_library(qsample_kernels OBJECT ${kernel_sources})
target_link_libraries(qsample_kernels PRIVATE qsample_settings)
add_library(qsample_library OBJECT ${library_sources})
target_link_libraries(qsample_library PRIVATE qsample_settings qsample_dependencies)
if(QSAMPLE_WITH_ONNXRUNTIME)
    target_sources(qsample_library PRIVATE ${onnxruntime_sources})
endif()
target_compile_definitions(qsample_library PRIVATE QSAMPLE_BUILDING_SHARED)

foreach(kind shared static)
    string(TOUPPER ${kind} type)
    add_library(qsample_${kind} ${type} $<TARGET_OBJECTS:qsample_kernels> $<TARGET_OBJECTS:qsample_library>)
    add_library(qsample::${kind} ALIAS qsample_${kind})
    set_target_properties(qsample_${kind} PROPERTIES OUTPUT_NAME qsample EXPORT_NAME ${kind})
    target_include_directories(qsample_${kind} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(qsample_${kind} PRIVATE qsample_dependencies)
endforeach()

file(GLOB program_sources CONFIGURE_DEPENDS programs/*.c)
file(GLOB examples CONFIGURE_DEPENDS examples/*.c)
if(QSAMPLE_BUILD_PROGRAMS AND program_sources)
    add_executable(qsample-run ${program_sources})
    target_link_libraries(qsample-run PRIVATE qsample::static qsample_settings qsample_dependencies)
    foreach(example ${examples})
        cmake_path(GET example STEM name)
        add_executable(qsample-${name} ${example})
        target_link_libraries(qsample-${name} PRIVATE qsample::shared qsample_settings)
    endforeach()
endif()
