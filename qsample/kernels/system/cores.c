#include "system.h"

#if defined(_WIN32)
#include <stdlib.h>
#include <windows.h>

int allowed_threads(void) {
    DWORD_PTR allowed, all;
    bool is_confined = GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all;
    return is_confined ? __builtin_popcountll(allowed) : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

static int physical_cores(void) {
    typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX Core;
    DWORD bytes = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
    char *cores = malloc(bytes);
    int count = 0;
    if (cores && GetLogicalProcessorInformationEx(RelationProcessorCore, (Core *)cores, &bytes)) {
        for (DWORD at = 0; at < bytes; at += ((Core *)(cores + at))->Size) count++;
    }
    free(cores);
    return count;
}

#ifdef __aarch64__
bool has_dot_products(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#endif

#elif defined(__linux__)
#include <sched.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <unistd.h>

int allowed_threads(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? (int)sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
}

/* Each core has one processor that is the first of its siblings. */
static int physical_cores(void) {
    int count = 0;
    for (int processor = 0, all = (int)sysconf(_SC_NPROCESSORS_CONF), first; processor < all; processor++) {
        char path[96];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
        FILE *siblings = fopen(path, "re");
        if (!siblings) continue;
        count += fscanf(siblings, "%d", &first) == 1 && first == processor;
        fclose(siblings);
    }
    return count;
}

#ifdef __aarch64__
bool has_dot_products(void) { return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */ }
#endif

#elif defined(__APPLE__)
#include <sys/sysctl.h>

/* 0 if the system does not know it. */
static int system_value(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

int allowed_threads(void) { return system_value("hw.logicalcpu"); }
static int physical_cores(void) { return system_value("hw.physicalcpu"); }

#if defined(__ARM_FEATURE_DOTPROD)
bool has_dot_products(void) { return true; }
#elif defined(__aarch64__)
bool has_dot_products(void) { return system_value("hw.optional.arm.FEAT_DotProd"); }
#endif

#else
#include <unistd.h>

int allowed_threads(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
static int physical_cores(void) { return 0; }

#ifdef __aarch64__
bool has_dot_products(void) { return false; }
#endif
#endif

int default_threads(void) {
    int allowed = allowed_threads(), physical = physical_cores();
    return physical && physical < allowed ? physical : allowed;
}
