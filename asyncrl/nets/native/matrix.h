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

typedef float Four __attribute__((vector_size(16), aligned(4)));

/* Squares of 4 by 4 are turned in registers. */
static void transpose(const float *from, float *to, size_t m, size_t n) {
    size_t rows = m / 4 * 4, columns = n / 4 * 4;
    for (size_t block = 0; block < rows; block += 16)
        for (size_t j = 0; j < columns; j += 4)
            for (size_t i = block; i < rows && i < block + 16; i += 4) {
                const float *at = from + i * n + j;
                Four a = *(Four *)at, b = *(Four *)(at + n), c = *(Four *)(at + 2 * n), d = *(Four *)(at + 3 * n);
#pragma GCC unroll 4
                for (int k = 0; k < 4; k++) *(Four *)(to + (j + k) * m + i) = (Four){a[k], b[k], c[k], d[k]};
            }
    for (size_t i = 0; i < m; i++)
        for (size_t j = i < rows ? columns : 0; j < n; j++) to[j * m + i] = from[i * n + j];
}
