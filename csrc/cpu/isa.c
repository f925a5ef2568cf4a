/* Chooses among the builds of the kernels: the one that fl_set_cpu_isa or FUSEDLM_CPU_ISA names, else the
 * best that this CPU runs. The features tested here are those that setup.py compiles each build with. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"

typedef struct {
    const char *name;
    const fl_backend *backend;
} instruction_set;

static instruction_set available[3]; /* best first */
static int available_count;
static atomic_int chosen;
static bool avx_vnni, avx512_vnni;

static void find_instruction_sets(void) {
#ifdef __x86_64__
    /* Not every compiler's __builtin_cpu_supports knows F16C. */
    unsigned eax, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    __builtin_cpu_init();
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    avx512_vnni = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx >> 11 & 1);
    avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
    if (avx512) available[available_count++] = (instruction_set){"avx512", &fl_backend_avx512};
    if (avx2) available[available_count++] = (instruction_set){"avx2", &fl_backend_avx2};
#endif
    available[available_count++] = (instruction_set){"portable", &fl_backend_portable};
}

__attribute__((constructor)) static void choose_instruction_set(void) {
    find_instruction_sets();
    const char *name = getenv("FUSEDLM_CPU_ISA");
    if (name && *name && !fl_set_cpu_isa(name))
        fprintf(stderr, "fusedlm: FUSEDLM_CPU_ISA is '%s', which this CPU does not run; using '%s'\n", name,
                fl_cpu_isa());
}

const char *fl_cpu_isa_available(int index) {
    return index >= 0 && index < available_count ? available[index].name : NULL;
}

const char *fl_cpu_isa(void) { return available[chosen].name; }

bool fl_set_cpu_isa(const char *name) {
    for (int i = 0; name && i < available_count; i++) {
        if (strcmp(name, available[i].name) != 0) continue;
        chosen = i;
        return true;
    }
    return false;
}

bool fl_cpu_has_vnni(int bits) { return bits == 512 ? avx512_vnni : avx_vnni; }

const fl_backend *fl_cpu_backend(void) { return available[chosen].backend; }
