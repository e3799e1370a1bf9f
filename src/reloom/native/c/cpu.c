// Built by itself, for the plainest CPU of the architecture, so that it is safe to call on any.
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// How many of the architecture's instruction sets this CPU has, in the order of ../build.py.
__attribute__((visibility("default"))) int reloom_instruction_sets(void) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return 0;
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 1;
    return !HAS("avx512vnni") ? 2 : !HAS("avx512bf16") ? 3 : 4;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 2 : 1;
#else
    return 2;  // every Arm Mac
#endif
}
