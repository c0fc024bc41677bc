/* A sum tree that processes share with no lock. Priorities are integers, so atomic additions commute exactly and
   the sums never drift. A node's 8 children fill one cache line. `levels[0]` holds the leaves. */
#include "asyncrl/core/native.h"

enum { FAN = 8 };

static inline void tree_propagate(int64_t **levels, int depth, int64_t leaf, int64_t change) {
    for (int level = 1; change && level <= depth; level++)
        __atomic_fetch_add(levels[level] + (leaf /= FAN), change, __ATOMIC_RELAXED);
}

static inline int64_t tree_set(int64_t **levels, int depth, int64_t leaf, int64_t value) {
    int64_t old = __atomic_exchange_n(levels[0] + leaf, value, __ATOMIC_SEQ_CST);
    tree_propagate(levels, depth, leaf, value - old);
    return old;
}

/* Finds the leaf at each `mass` from the left. All go down a level together, so their cache misses overlap. */
static void tree_find(int64_t **levels, int depth, int64_t *mass, int64_t *found, int64_t count) {
    for (int64_t i = 0; i < count; i++) found[i] = 0;
    for (int level = depth - 1; level >= 0; level--)
        for (int64_t i = 0; i < count; i++) {
            const int64_t *children = levels[level] + found[i] * FAN;
            int64_t sum = 0, before = 0, child = 0;
            for (int c = 0; c < FAN - 1; c++) {
                int64_t weight = __atomic_load_n(children + c, __ATOMIC_RELAXED);
                int64_t passed = (sum += weight) <= mass[i];
                child += passed;
                before += weight & -passed;
            }
            mass[i] -= before;
            found[i] = found[i] * FAN + child;
            if (level) __builtin_prefetch(levels[level - 1] + found[i] * FAN);
        }
}
