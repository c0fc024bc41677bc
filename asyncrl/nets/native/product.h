/* The product for vectors of LANES floats, up to WIDEST of them side by side. matrix.h includes it for each width. */
typedef float NAMED(vec) __attribute__((vector_size(4 * LANES), aligned(4)));
#define vec NAMED(vec)

/* `tall` rows by `wide` vectors of c += a·b, held in registers. */
TARGET static inline __attribute__((always_inline)) void NAMED(tile)(
    const int tall, const int wide, int m, int depth, Matrix a, const float *b, ptrdiff_t stride, Matrix c, int n,
    int packed) {
    vec sum[MOST_ROWS][WIDEST];
    const float *row[MOST_ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < tall; i++) {
        row[i] = a.data + a.rows[i < m ? i : 0];
        for (int v = 0; v < wide; v++) sum[i][v] = (vec){0};
    }
    for (int k = 0; k < depth; k++, b += stride) {
        ptrdiff_t column = a.columns[k];
#pragma GCC unroll 8
        for (int i = 0; i < tall; i++)
            for (int v = 0; v < wide; v++) sum[i][v] += row[i][column] * *(const vec *)(b + v * LANES);
    }
#pragma GCC unroll 8
    for (int i = 0; i < tall; i++) {
        if (i >= m) break;
        float *to = c.data + c.rows[i];
#pragma GCC unroll 4
        for (int v = 0; v < wide; v++) {
            if (packed) {
                *(vec *)(to + c.columns[v * LANES]) += sum[i][v];
            } else {
                float part[LANES];
                *(vec *)part = sum[i][v];
                for (int j = 0; j < LANES && v * LANES + j < n; j++) to[c.columns[v * LANES + j]] += part[j];
            }
        }
    }
}

/* Every row of c, for `wide` vectors of its columns from j on. */
TARGET static inline __attribute__((always_inline)) void NAMED(panel)(
    const int wide, int m, int n, int j, int depth, Matrix a, const float *b, Matrix c) {
    float strip[STRIP_FLOATS] __attribute__((aligned(64)));
    const int tall = wide * 2 > WIDEST ? 6 : MOST_ROWS;
    int stride = n, packed = j + LANES <= n; /* these columns of c are whole vectors in memory */
    b += j;
    if (!packed) {
        for (int k = 0; k < depth; k++) {
            ((vec *)strip)[k] = (vec){0};
            for (int v = 0; j + v < n; v++) strip[k * LANES + v] = b[k * n + v];
        }
        b = strip, stride = LANES;
    } else if (m > 3 * tall) {
        /* These are read many times: rows far apart would evict one another, and unaligned ones load twice. */
        for (int k = 0; k < depth; k++)
#pragma GCC unroll 4
            for (int v = 0; v < wide; v++) ((vec *)strip)[wide * k + v] = ((const vec *)(b + k * n))[v];
        b = strip, stride = wide * LANES;
    }
    for (int v = 0; packed && v < wide * LANES; v++)
        packed = c.columns[j + v] == c.columns[j + v / LANES * LANES] + v % LANES;
    if (tall == 6 && (m == 4 || m == 8)) { /* A step of an LSTM has so few rows that tiles of 6 would waste a third. */
        for (int i = 0; i < m; i += 4)
            NAMED(tile)(4, wide, 4, depth, (Matrix){a.data, a.rows + i, a.columns}, b, stride,
                        (Matrix){c.data, c.rows + i, c.columns + j}, n - j, packed);
        return;
    }
    for (int i = 0; i < m; i += tall)
        NAMED(tile)(tall, wide, m - i, depth, (Matrix){a.data, a.rows + i, a.columns}, b, stride,
                    (Matrix){c.data, c.rows + i, c.columns + j}, n - j, packed);
}

TARGET static void NAMED(multiply)(int m, int n, int depth, Matrix a, const float *b, Matrix c) {
    const int deepest = n >= 4 * LANES && WIDEST == 4 ? STRIP_FLOATS / (4 * LANES) : 256;
    for (int k = 0; k < depth; k += deepest)
        for (int i = 0, rows; i < m; i += rows) {
            int steps = depth - k < deepest ? depth - k : deepest, j = 0;
            rows = m - i < 2 * BLOCK_ROWS ? m - i : BLOCK_ROWS;
            Matrix from = {a.data, a.rows + i, a.columns + k}, to = {c.data, c.rows + i, c.columns};
            const float *part = b + (ptrdiff_t)k * n;
            for (; j + WIDEST * LANES <= n; j += WIDEST * LANES) NAMED(panel)(WIDEST, rows, n, j, steps, from, part, to);
            for (; WIDEST > 2 && j + 2 * LANES <= n; j += 2 * LANES) NAMED(panel)(2, rows, n, j, steps, from, part, to);
            for (; j < n; j += LANES) NAMED(panel)(1, rows, n, j, steps, from, part, to);
        }
}

#undef vec
#undef NAMED
#undef TARGET
#undef LANES
#undef WIDEST
