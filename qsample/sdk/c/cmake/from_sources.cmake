# Builds the dependencies from their own releases, as one static library.
#
# With no network, unpack each release and name its folder: -DFETCHCONTENT_SOURCE_DIR_CJSON=..., and likewise for
# PCRE2, UTF8PROC and XXHASH.
include(FetchContent)
if(POLICY CMP0135)
    cmake_policy(SET CMP0135 NEW)
endif()

# Their own CMake projects are not used: they would add tests, programs and install rules to this one.
macro(qsample_fetch name release checksum)
    FetchContent_Declare(${name} URL https://github.com/${release} URL_HASH SHA256=${checksum} SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(${name})
endmacro()

qsample_fetch(cjson DaveGamble/cJSON/archive/refs/tags/v1.7.18.tar.gz
              3aa806844a03442c00769b83e99970be70fbef03735ff898f4811dd03b9f5ee5)
qsample_fetch(pcre2 PCRE2Project/pcre2/releases/download/pcre2-10.46/pcre2-10.46.tar.gz
              8d28d7f2c3b970c3a4bf3776bcbb5adfc923183ce74bc8df1ebaad8c1985bd07)
qsample_fetch(utf8proc JuliaStrings/utf8proc/archive/refs/tags/v2.9.0.tar.gz
              18c1626e9fc5a2e192311e36b3010bfc698078f692888940f1fa150547abb0c1)
qsample_fetch(xxhash Cyan4973/xxHash/archive/v0.8.3.tar.gz
              aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)

# As PCRE2's NON-AUTOTOOLS-BUILD says, and with no just-in-time compiler.
set(generated ${PROJECT_BINARY_DIR}/pcre2)
configure_file(${pcre2_SOURCE_DIR}/src/config.h.generic ${generated}/private/config.h COPYONLY)
configure_file(${pcre2_SOURCE_DIR}/src/pcre2.h.generic ${generated}/pcre2.h COPYONLY)
configure_file(${pcre2_SOURCE_DIR}/src/pcre2_chartables.c.dist ${generated}/pcre2_chartables.c COPYONLY)
file(GLOB pcre2_sources ${pcre2_SOURCE_DIR}/src/pcre2_*.c)
list(FILTER pcre2_sources EXCLUDE REGEX "_(dftables|fuzzsupport|jit_match|jit_misc|jit_test|printint|ucptables)\\.c$")
list(FILTER pcre2_sources EXCLUDE REGEX "_(convert|dfa_match|serialize)\\.c$") # qsample has no use for these

add_library(qsample_dependencies STATIC ${cjson_SOURCE_DIR}/cJSON.c ${utf8proc_SOURCE_DIR}/utf8proc.c
            ${pcre2_sources} ${generated}/pcre2_chartables.c)
target_include_directories(qsample_dependencies PRIVATE ${generated}/private ${pcre2_SOURCE_DIR}/src)
foreach(folder ${cjson_SOURCE_DIR} ${generated} ${utf8proc_SOURCE_DIR} ${xxhash_SOURCE_DIR})
    target_include_directories(qsample_dependencies SYSTEM PUBLIC $<BUILD_INTERFACE:${folder}>)
endforeach()
target_compile_definitions(qsample_dependencies PUBLIC CJSON_HIDE_SYMBOLS PCRE2_STATIC UTF8PROC_STATIC
                           PRIVATE HAVE_CONFIG_H HAVE_MEMMOVE PCRE2_CODE_UNIT_WIDTH=8 SUPPORT_PCRE2_8 SUPPORT_UNICODE
                                   ENABLE_LOCALES) # so that cJSON reads numbers whatever the app's locale is
