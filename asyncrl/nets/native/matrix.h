/* The one matrix product behind every layer, forward and backward, with the widest vectors that the CPU has. */
#include <stddef.h>

#include "asyncrl/core/native.h"

enum { MOST_ROWS = 8, BLOCK_ROWS = 192, STRIP_FLOATS = 8192 };

/* Element (i, j) is data[rows[i] + columns[j]]. An image's patches form such a matrix with no copying, and
   swapping the two tables transposes it, so one product serves convolutions and their gradients alike. */
typedef struct {
    float *data;
    const int32_t *rows, *columns;
} Matrix;

#define NAMED(name) name##_plain
#define TARGET
#define LANES 4
#define WIDEST 2
#include "asyncrl/nets/native/product.h"

#ifdef __x86_64__
#define NAMED(name) name##_avx2
#define TARGET AVX2_FMA
#define LANES 8
#define WIDEST 2
#include "asyncrl/nets/native/product.h"

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define WIDEST 4
#include "asyncrl/nets/native/product.h"
#endif

static int most_lanes = 16; /* tests lower it, to reach each build */

/* c[m, n] += a[m, depth] · b[depth, n]. The rows of b are contiguous. */
static void multiply(int m, int n, int depth, Matrix a, const float *b, Matrix c) {
#ifdef __x86_64__
    if (most_lanes >= 16 && n > 8 && __builtin_cpu_supports("avx512f")) return multiply_avx512(m, n, depth, a, b, c);
    if (most_lanes >= 8 && has_avx2_fma()) return multiply_avx2(m, n, depth, a, b, c);
#endif
    multiply_plain(m, n, depth, a, b, c);
}

static void transpose(const float *from, float *to, size_t m, size_t n) {
    for (size_t block = 0; block < m; block += 8)
        for (size_t j = 0; j < n; j++)
            for (size_t i = block; i < m && i < block + 8; i++) to[j * m + i] = from[i * n + j];
}
