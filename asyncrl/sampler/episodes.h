/* The counting of episodes, in loops with no branch, so that they are vectorised. Every flag is 0 or 1. */
#include <stddef.h>

#include "asyncrl/core/native.h"

/* Adds a step to each present slot's episode. `finished` comes in as 0 where an ending would only be a lost life. */
VECTORISED static void add_steps(const double *restrict reward, const uint8_t *restrict present,
                                 const uint8_t *restrict terminated, const uint8_t *restrict truncated,
                                 uint8_t *restrict finished, uint8_t *restrict first, double *restrict scores,
                                 int64_t *restrict lengths, size_t n) {
    for (size_t i = 0; i < n; i++) {
        uint8_t ended = present[i] & (terminated[i] | truncated[i]);
        finished[i] &= ended;
        first[i] = ended | (first[i] & ~present[i]);
    }
    for (size_t i = 0; i < n; i++) {
        double earned = reward[i];
        scores[i] += present[i] ? earned : 0;
        lengths[i] += present[i];
    }
}

VECTORISED static void clear_episodes(const uint8_t *restrict chosen, double *restrict scores,
                                      int64_t *restrict lengths, size_t n) {
    for (size_t i = 0; i < n; i++) {
        union { double value; int64_t bits; } score = {scores[i]};
        score.bits &= (int64_t)chosen[i] - 1;
        scores[i] = score.value;
        lengths[i] &= (int64_t)chosen[i] - 1;
    }
}
