# The target qsample_dependencies: the headers and the libraries of everything that qsample uses.

# The cache variables QSAMPLE_<name>_INCLUDE and QSAMPLE_<name>_LIBRARY say where it is, if CMake does not find it.
function(qsample_find name header library advice)
    find_path(QSAMPLE_${name}_INCLUDE ${header} PATH_SUFFIXES cjson onnxruntime onnxruntime/core/session)
    if(NOT QSAMPLE_${name}_INCLUDE)
        message(FATAL_ERROR "qsample needs the header ${header}, which was not found. ${advice}")
    endif()
    target_include_directories(qsample_dependencies SYSTEM INTERFACE $<BUILD_INTERFACE:${QSAMPLE_${name}_INCLUDE}>)
    if(library)
        find_library(QSAMPLE_${name}_LIBRARY ${library})
        if(NOT QSAMPLE_${name}_LIBRARY)
            message(FATAL_ERROR "qsample needs the library ${library}, which was not found. ${advice}")
        endif()
        target_link_libraries(qsample_dependencies INTERFACE ${QSAMPLE_${name}_LIBRARY})
    endif()
endfunction()

if(QSAMPLE_BUILD_DEPENDENCIES)
    include(cmake/from_sources.cmake)
else()
    add_library(qsample_dependencies INTERFACE)
    set(advice [[Install its dependencies:
  apt install libcjson-dev libpcre2-dev libutf8proc-dev libxxhash-dev
  brew install cjson pcre2 utf8proc xxhash
Or let CMake download and build them, with -DQSAMPLE_BUILD_DEPENDENCIES=ON.]])
    qsample_find(CJSON cJSON.h cjson "${advice}")
    qsample_find(PCRE2 pcre2.h pcre2-8 "${advice}")
    qsample_find(UTF8PROC utf8proc.h utf8proc "${advice}")
    qsample_find(XXHASH xxhash.h "" "${advice}")
endif()

if(QSAMPLE_WITH_ONNXRUNTIME)
    qsample_find(ONNXRUNTIME onnxruntime_c_api.h onnxruntime
                 "Set QSAMPLE_ONNXRUNTIME_INCLUDE to the header's folder and QSAMPLE_ONNXRUNTIME_LIBRARY to the file.")
    target_compile_definitions(qsample_dependencies INTERFACE $<BUILD_INTERFACE:QSAMPLE_WITH_ONNXRUNTIME>)
endif()

if(WIN32)
    target_link_libraries(qsample_dependencies INTERFACE bcrypt)
    if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
        add_link_options(-static) # so that none of GCC's own DLLs is needed
    endif()
elseif(ANDROID OR APPLE) # their C libraries have the threads
    target_link_libraries(qsample_dependencies INTERFACE m)
else()
    target_link_libraries(qsample_dependencies INTERFACE m pthread)
endif()
