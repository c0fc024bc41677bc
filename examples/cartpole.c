// The cart and pole of Barto, Sutton and Anderson (1983), many at once. c_cartpole.py makes it a gymnasium VectorEnv.

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define GRAVITY 9.8f
#define POLE_MASS 0.1f
#define TOTAL_MASS 1.1f
#define HALF_POLE 0.5f
#define PUSH 10.0f
#define DT 0.02f
#define TRACK 2.4f
#define TILT 0.20943951f  // This is 12 degrees.

typedef struct {
    float x, speed, angle, spin;
} State;

typedef struct {
    int64_t count, time_limit;
    uint64_t random;
    State *states, *final_obs;  // The env owns these three arrays,
    int32_t *ages;
    State *obs;  // and it is lent these four.
    double *rewards;
    bool *terminated, *truncated;
} Carts;

// Draws from -0.05 to 0.05, with the upper bits of a linear congruential generator.
static float jitter(Carts *carts) {
    carts->random = carts->random * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)(carts->random >> 32) * (0.05f / 2147483648.0f);
}

static void restart(Carts *carts, int64_t i) {
    carts->states[i] = (State){jitter(carts), jitter(carts), jitter(carts), jitter(carts)};
    carts->ages[i] = 0;
}

static State advance(State s, float force) {
    float sine = sinf(s.angle), cosine = cosf(s.angle);
    float shove = (force + POLE_MASS * HALF_POLE * s.spin * s.spin * sine) / TOTAL_MASS;
    float inertia = HALF_POLE * (4.0f / 3 - POLE_MASS * cosine * cosine / TOTAL_MASS);
    float turning = (GRAVITY * sine - cosine * shove) / inertia;
    float acceleration = shove - POLE_MASS * HALF_POLE * turning * cosine / TOTAL_MASS;
    return (State){s.x + DT * s.speed, s.speed + DT * acceleration, s.angle + DT * s.spin, s.spin + DT * turning};
}

void reset(Carts *carts, const bool *chosen) {
    for (int64_t i = 0; i < carts->count; i++) {
        if (chosen[i]) restart(carts, i);
        carts->obs[i] = carts->states[i];
    }
}

void step(Carts *carts, const int64_t *actions) {
    for (int64_t i = 0; i < carts->count; i++) {
        State s = carts->states[i] = advance(carts->states[i], PUSH * (2 * actions[i] - 1));
        carts->rewards[i] = 1;
        carts->terminated[i] = fabsf(s.x) > TRACK || fabsf(s.angle) > TILT;
        carts->truncated[i] = ++carts->ages[i] >= carts->time_limit;
        if (carts->terminated[i] || carts->truncated[i]) {
            carts->final_obs[i] = s;
            restart(carts, i);
        }
        carts->obs[i] = carts->states[i];
    }
}
