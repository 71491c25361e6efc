# The targets are qsample::shared, qsample::static, qsample-run, and qsample-NAME for each of examples/NAME.c.
cmake_minimum_required(VERSION 3.21)
project(qsample C)

option(QSAMPLE_WITH_ONNXRUNTIME "Run other targets' graphs too, with ONNX Runtime" OFF)
option(QSAMPLE_BUILD_DEPENDENCIES "Download and build cJSON, PCRE2, utf8proc and xxHash" ${CMAKE_CROSSCOMPILING})
option(QSAMPLE_BUILD_PROGRAMS "Build qsample-run and the examples" ${PROJECT_IS_TOP_LEVEL})
option(QSAMPLE_INSTALL "Install the header, the libraries and qsample-run" ${PROJECT_IS_TOP_LEVEL})
option(QSAMPLE_STRICT_BUILD "Treat the compiler's warnings as errors" $ENV{QSAMPLE_STRICT_BUILD})

if(MSVC OR CMAKE_C_SIMULATE_ID STREQUAL "MSVC" OR NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
    message(FATAL_ERROR "qsample's kernels need GCC or Clang. On Windows, build with MinGW-w64, or with Zig and "
                        "cmake/zig.cmake. A program that is built with MSVC can then use the DLL.")
endif()
if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
    message(FATAL_ERROR "qsample needs a 64-bit target, such as x86-64 or arm64.")
endif()
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release) # in this folder only, so a project that adds it keeps its own
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

add_library(qsample_settings INTERFACE) # how all of qsample's own code is compiled
target_compile_definitions(qsample_settings INTERFACE _GNU_SOURCE)
target_compile_options(qsample_settings INTERFACE -std=gnu11 -Wall -Wextra $<$<BOOL:${QSAMPLE_STRICT_BUILD}>:-Werror>
                       -ffp-contract=off -fno-fast-math -fno-math-errno) # the same bits on every machine
if(WIN32 AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC cannot align Windows' stack for AVX, and checks formats against an older printf than the one that it calls.
    target_compile_options(qsample_settings INTERFACE -Wa,-muse-unaligned-vector-move -Wno-format)
endif()

add_library(qsample_internals INTERFACE) # and how the library's is. Only qsample.h's functions are exported
target_link_libraries(qsample_internals INTERFACE qsample_settings)
target_include_directories(qsample_internals INTERFACE include src)
target_compile_definitions(qsample_internals INTERFACE EXPORTED=)
target_compile_options(qsample_internals INTERFACE "SHELL:-include \"${PROJECT_SOURCE_DIR}/src/private_names.h\"")

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/kernels/*.c)
file(GLOB_RECURSE onnxruntime_sources CONFIGURE_DEPENDS src/backends/onnxruntime/*.c src/kernels/hosts/onnxruntime.c)
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(REMOVE_ITEM library_sources ${kernel_sources} ${onnxruntime_sources})
list(REMOVE_ITEM kernel_sources ${onnxruntime_sources})

add_library(qsample_kernels OBJECT ${kernel_sources})
target_link_libraries(qsample_kernels PRIVATE qsample_internals)
add_library(qsample_library OBJECT ${library_sources})
target_link_libraries(qsample_library PRIVATE qsample_internals qsample_dependencies)
if(QSAMPLE_WITH_ONNXRUNTIME)
    target_sources(qsample_library PRIVATE ${onnxruntime_sources})
endif()

foreach(kind shared static)
    string(TOUPPER ${kind} type)
    add_library(qsample_${kind} ${type} $<TARGET_OBJECTS:qsample_kernels> $<TARGET_OBJECTS:qsample_library>)
    add_library(qsample::${kind} ALIAS qsample_${kind})
    set_target_properties(qsample_${kind} PROPERTIES OUTPUT_NAME qsample EXPORT_NAME ${kind})
    target_include_directories(qsample_${kind} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_libraries(qsample_${kind} PRIVATE qsample_dependencies)
endforeach()
if(WIN32) # with dllexport in the objects, every program that links the static library would export the functions
    target_sources(qsample_shared PRIVATE src/qsample.def)
else()
    target_compile_definitions(qsample_library PRIVATE QSAMPLE_BUILDING_SHARED)
endif()
if(ANDROID) # some devices have pages of 16 KiB
    target_link_options(qsample_shared PRIVATE LINKER:-z,max-page-size=16384)
endif()

function(qsample_add_program name library)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE ${library} qsample_settings)
    if(WIN32)
        target_sources(${name} PRIVATE programs/windows/start.c)
        set_source_files_properties(${ARGN} PROPERTIES COMPILE_DEFINITIONS main=main_in_utf8)
        target_link_options(${name} PRIVATE -municode)
        target_link_libraries(${name} PRIVATE $<$<C_COMPILER_ID:GNU>:pthread>) # for clock_gettime
    endif()
endfunction()

file(GLOB program_sources CONFIGURE_DEPENDS programs/*.c)
file(GLOB examples CONFIGURE_DEPENDS examples/*.c)
if(QSAMPLE_BUILD_PROGRAMS)
    qsample_add_program(qsample-run "qsample::static;qsample_dependencies" ${program_sources})
    foreach(example ${examples})
        cmake_path(GET example STEM name)
        qsample_add_program(qsample-${name} qsample::shared ${example})
    endforeach()
endif()

if(QSAMPLE_INSTALL) # for find_package(qsample)
    install(FILES include/qsample.h TYPE INCLUDE)
    install(TARGETS qsample_shared qsample_static qsample_dependencies EXPORT qsample
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(EXPORT qsample NAMESPACE qsample:: FILE qsampleConfig.cmake
            DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/qsample)
    if(TARGET qsample-run)
        install(TARGETS qsample-run)
    endif()
endif()
