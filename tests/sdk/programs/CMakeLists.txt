# The tests' programs, one for each .c file here, around the project that `qsample sdk c` wrote to QSAMPLE_PROJECT.
cmake_minimum_required(VERSION 3.21)
project(qsample_tests C)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(QSAMPLE_BUILD_PROGRAMS ON)
add_subdirectory(${QSAMPLE_PROJECT} qsample)

function(compile_loops name flag)
    set_source_files_properties(${QSAMPLE_PROJECT}/src/kernels/isa/${name}.c TARGET_DIRECTORY qsample_kernels
                                PROPERTIES COMPILE_OPTIONS ${flag})
endfunction()

# These only save time.
if(QSAMPLE_BUILD_DEPENDENCIES)
    target_compile_options(qsample_dependencies PRIVATE -O0)
endif()
foreach(name ${ABSENT_INSTRUCTION_SETS}) # which this CPU cannot run
    compile_loops(${name} -fno-sanitize=all)
endforeach()
if(FASTEST_INSTRUCTION_SET) # which most tests run. Under the sanitizers, this makes them three times as fast
    compile_loops(${FASTEST_INSTRUCTION_SET} -O2)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE qsample::static qsample_internals qsample_dependencies)
endforeach()

# The kernels alone, as the Python package has them, so that tests/native/test_builds.py need not compile them again.
if(WITH_KERNELS_LIBRARY)
    target_compile_options(qsample_internals INTERFACE -UEXPORTED)
    add_library(kernels MODULE ${QSAMPLE_PROJECT}/src/kernels/hosts/onnxruntime.c $<TARGET_OBJECTS:qsample_kernels>)
    target_link_libraries(kernels PRIVATE qsample_internals m)
    target_link_options(kernels PRIVATE LINKER:--defsym=RegisterCustomOps=qsample_private_RegisterCustomOps)
endif()
