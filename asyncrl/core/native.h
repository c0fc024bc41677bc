/* Atomics, the futex bell, and run-time choice of vector instructions. */
#pragma once
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A VECTORISED function is compiled twice, and the loader picks the copy that the processor can run. */
#if !defined(__x86_64__) || !defined(__GLIBC__) || !__has_attribute(target_clones)
#define VECTORISED /* aarch64 always has NEON; musl's loader cannot pick */
#elif __GNUC__ >= 12 && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else /* these compilers take one feature for each copy, so there is no FMA */
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif

/* For a kernel that needs FMA from every compiler: mark a copy AVX2_FMA, and call it if `has_avx2_fma()`. */
#ifdef __x86_64__
#define AVX2_FMA __attribute__((target("avx2,fma")))
#define has_avx2_fma() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define AVX2_FMA
#define has_avx2_fma() 0
#endif

#define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define fetch_add(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
#define full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define read_fence() __atomic_thread_fence(__ATOMIC_ACQUIRE)

static inline int compare_swap(int64_t *word, int64_t expected, int64_t value) {
    return __atomic_compare_exchange_n(word, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

enum { BELL_WAIT, BELL_WAKE }; /* FUTEX_WAIT and FUTEX_WAKE, so that the kernel's headers need not be installed */

/* A counter to sleep on, one cache line wide. Ringing makes a system call only when it ends a sleep. */
typedef struct {
    uint32_t count, wake_at, asleep, padding[13];
} Bell;

static inline uint32_t bell_count(Bell *bell) { return __atomic_load_n(&bell->count, __ATOMIC_SEQ_CST); }

/* The difference is signed so that the count may wrap around. */
static inline int bell_reached(Bell *bell, uint32_t target) { return (int32_t)(bell_count(bell) - target) >= 0; }

static inline void bell_ring(Bell *bell, uint32_t times) {
    fetch_add(&bell->count, times);
    if (__atomic_load_n(&bell->asleep, __ATOMIC_SEQ_CST) && bell_reached(bell, load_acquire(&bell->wake_at)) &&
        __atomic_exchange_n(&bell->asleep, 0, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &bell->asleep, BELL_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Returns 1 once the count reaches `target`, and 0 on a signal or after `timeout` seconds of sleep. */
static inline int bell_wait(Bell *bell, uint32_t target, double spin, double timeout) {
    if (bell_reached(bell, target)) return 1;
    for (double end = now() + spin; now() < end; sched_yield())
        if (bell_reached(bell, target)) return 1;
    struct timespec limit = {(time_t)timeout, (long)((timeout - (time_t)timeout) * 1e9)};
    for (;;) {
        /* Each side writes its word and then reads the other's, sequentially consistent: one must see the other. */
        store_release(&bell->wake_at, target);
        __atomic_store_n(&bell->asleep, 1, __ATOMIC_SEQ_CST);
        if (bell_reached(bell, target)) return 1;
        long failed = syscall(SYS_futex, &bell->asleep, BELL_WAIT, 1, &limit, NULL, 0);
        if (bell_reached(bell, target)) return 1;
        if (failed && errno != EAGAIN) return 0;
    }
}
