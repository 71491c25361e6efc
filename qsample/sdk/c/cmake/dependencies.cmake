# The target qsample_dependencies: the headers and the libraries of everything that qsample uses.
add_library(qsample_dependencies INTERFACE)

# The cache variables QSAMPLE_<name>_INCLUDE and QSAMPLE_<name>_LIBRARY say where it is, if CMake does not find it.
function(qsample_find name header library advice)
    find_path(QSAMPLE_${name}_INCLUDE ${header} PATH_SUFFIXES cjson onnxruntime onnxruntime/core/session)
    if(library)
        find_library(QSAMPLE_${name}_LIBRARY ${library})
    endif()
    if(NOT QSAMPLE_${name}_INCLUDE OR (library AND NOT QSAMPLE_${name}_LIBRARY))
        message(FATAL_ERROR "qsample needs ${header} and its library. ${advice}")
    endif()
    target_include_directories(qsample_dependencies SYSTEM INTERFACE $<BUILD_INTERFACE:${QSAMPLE_${name}_INCLUDE}>)
    target_link_libraries(qsample_dependencies INTERFACE ${QSAMPLE_${name}_LIBRARY})
endfunction()

set(advice [[Install what it needs:
  apt install libcjson-dev libpcre2-dev libutf8proc-dev libxxhash-dev
  brew install cjson pcre2 utf8proc xxhash
Or let CMake download and build them, with -DQSAMPLE_BUILD_DEPENDENCIES=ON.]])
qsample_find(CJSON cJSON.h cjson "${advice}")
qsample_find(PCRE2 pcre2.h pcre2-8 "${advice}")
qsample_find(UTF8PROC utf8proc.h utf8proc "${advice}")
qsample_find(XXHASH xxhash.h "" "${advice}")

if(QSAMPLE_WITH_ONNXRUNTIME)
    qsample_find(ONNXRUNTIME onnxruntime_c_api.h onnxruntime
                 "Set QSAMPLE_ONNXRUNTIME_INCLUDE to the header's folder, and QSAMPLE_ONNXRUNTIME_LIBRARY to the library.")
    target_compile_definitions(qsample_dependencies INTERFACE $<BUILD_INTERFACE:QSAMPLE_WITH_ONNXRUNTIME>)
endif()

target_link_libraries(qsample_dependencies INTERFACE m pthread)
