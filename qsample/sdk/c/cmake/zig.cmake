# A toolchain file that builds for another system with Zig's C compiler, which `pip install ziglang` installs:
#
#     cmake -S . -B windows --toolchain cmake/zig.cmake -DZIG_TARGET=x86_64-windows-gnu
#
# Other targets are aarch64-windows-gnu, aarch64-macos, x86_64-macos, aarch64-linux-gnu and x86_64-linux-musl.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
find_program(ZIG NAMES zig python-zig REQUIRED)

if(ZIG_TARGET MATCHES "-windows")
    set(CMAKE_SYSTEM_NAME Windows)
elseif(ZIG_TARGET MATCHES "-macos")
    set(CMAKE_SYSTEM_NAME Darwin)
elseif(ZIG_TARGET MATCHES "-linux")
    set(CMAKE_SYSTEM_NAME Linux)
else()
    message(FATAL_ERROR "Set ZIG_TARGET, such as to x86_64-windows-gnu, aarch64-macos or aarch64-linux-gnu.")
endif()
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})

set(CMAKE_C_COMPILER ${ZIG} cc -target ${ZIG_TARGET})
set(CMAKE_C_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar rcs <TARGET> <OBJECTS>")
set(CMAKE_C_FLAGS_RELEASE_INIT -g0) # or Zig would add debugging information
