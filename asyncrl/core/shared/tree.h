/* A sum tree that processes share with no lock. Priorities are integers, so atomic additions commute exactly and
   the sums never drift. A node's 8 children fill one cache line. `levels[0]` holds the leaves. */
#include "asyncrl/core/native.h"

enum { FAN = 8 };

/* Brings an address into the cache and the TLB. In a short loop of its own, many such misses overlap. */
static inline void touch(const volatile void *address) { (void)*(const volatile char *)address; }

static inline void tree_propagate(int64_t **levels, int depth, int64_t leaf, int64_t change) {
    for (int level = 1; change && level <= depth; level++)
        __atomic_fetch_add(levels[level] + (leaf /= FAN), change, __ATOMIC_RELAXED);
}

static inline int64_t tree_set(int64_t **levels, int depth, int64_t leaf, int64_t value) {
    int64_t old = __atomic_exchange_n(levels[0] + leaf, value, __ATOMIC_SEQ_CST);
    tree_propagate(levels, depth, leaf, value - old);
    return old;
}

/* If `weight` fits in `mass`, takes it out and returns all ones. */
static inline int64_t pass_over(int64_t *mass, int64_t weight) {
    int64_t fits = (weight - *mass - 1) >> 63;
    *mass -= weight & fits;
    return fits;
}

/* Finds the leaf at each `mass` from the left. All go down a level together. */
static void tree_find(int64_t **levels, int depth, int64_t *mass, int64_t *found, int64_t count) {
    _Static_assert(FAN == 8, "the search below halves the children three times");
    for (int64_t i = 0; i < count; i++) found[i] = 0;
    for (int level = depth - 1; level >= 0; level--) {
        const volatile int64_t *nodes = levels[level];
        for (int64_t i = 0; level < 3 && i < count; i++) touch(nodes + found[i] * FAN);
        for (int64_t i = 0; i < count; i++) { /* a binary search among the children, with no branch */
            int64_t left = mass[i], node = found[i] * FAN;
            node += pass_over(&left, nodes[node] + nodes[node + 1] + nodes[node + 2] + nodes[node + 3]) & 4;
            node += pass_over(&left, nodes[node] + nodes[node + 1]) & 2;
            node += pass_over(&left, nodes[node]) & 1;
            mass[i] = left, found[i] = node;
        }
    }
}
