// This is built by itself, for the plainest CPU of the architecture, so that it is safe to call on any.
#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux kills a process that uses tiles without having asked. The permission covers its threads and its forks.
static int may_use_amx(void) {
    enum { BF16 = 1 << 22, TILES = 1 << 24, INT8 = 1 << 25, ALL = BF16 | TILES | INT8 };
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    unsigned a, b, c, d;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & ALL) != ALL) return 0;
    return syscall(SYS_arch_prctl, (long)ARCH_REQ_XCOMP_PERM, (long)XFEATURE_XTILEDATA) == 0;
}
#elif defined(__x86_64__)
static int may_use_amx(void) { return 0; }
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

// Counts how many of the architecture's instruction sets this CPU has, in the order of ../build.py.
__attribute__((visibility("default"))) int reloom_instruction_sets(void) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return 0;
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 1;
    return !HAS("avx512vnni") ? 2 : !HAS("avx512bf16") ? 3 : !may_use_amx() ? 4 : 5;
#elif defined(__linux__)
    enum { I8MM = 1 << 13, BF16 = 1 << 14 };  // Older C libraries lack HWCAP2_I8MM and HWCAP2_BF16.
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return 1;
    return (getauxval(AT_HWCAP2) & (I8MM | BF16)) == (I8MM | BF16) ? 3 : 2;
#else
    return 2;  // Every Arm Mac has dot products.
#endif
}
