/* A picture to a model's size, for scaling.py. */
#include "common.h"

enum { STRIP = 16, RUN = 3 * STRIP, WEIGHT_BITS = 22 }; /* Pillow's precision, so that sums round as its do */

typedef struct { int32_t first, count, weights[30]; } Taps; /* enough for a bicubic filter that shrinks 7 times */

static double filter_at(double distance, int64_t radius) {
    const double d = fabs(distance);
    if (d >= radius) return 0;
    if (radius == 1) return 1 - d;
    return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : ((2.5 - 0.5 * d) * d - 4) * d + 2; /* Catmull-Rom */
}

/* For `count` pixels that cover `from` to `to` of a side. The filter widens as the picture shrinks. */
static void plan_taps(Taps *taps, int64_t count, float from, float to, int64_t side, int64_t radius) {
    const double step = (double)(to - from) / count, stretch = step > 1 ? step : 1, narrowing = 1 / stretch;
    for (int64_t i = 0; i < count; i++, taps++) {
        const double centre = from + (i + 0.5) * step, start = centre - radius * stretch + 0.5;
        double weights[sizeof taps->weights / 4], sum = 0;
        taps->first = start > 0 ? start : 0;
        taps->count = fewer(centre + radius * stretch + 0.5, side) - taps->first;
        for (int t = 0; t < taps->count; t++)
            sum += weights[t] = filter_at((taps->first + t - centre + 0.5) * narrowing, radius);
        for (int t = 0; t < taps->count; t++)
            taps->weights[t] = weights[t] / sum * (1 << WEIGHT_BITS) + copysign(0.5, weights[t]);
    }
}

/* A weighted sum of runs of bytes that lie `pitch` apart. A run's sums fit in registers. */
VECTORISED void blend(const uint8_t *restrict in, int64_t pitch, const Taps *taps, uint8_t *restrict out) {
    typedef int32_t Words8 __attribute__((vector_size(32)));
    union { int32_t each[RUN]; Words8 eights[RUN / 8]; } sums;
    for (int i = 0; i < RUN; i++) sums.each[i] = 1 << (WEIGHT_BITS - 1);
    in += taps->first * pitch;
    for (int t = 0; t < taps->count; t++, in += pitch)
#ifdef __x86_64__ /* spelt out, AVX2 widens eight bytes in one step and is twice as fast; NEON would go scalar */
        for (int i = 0; i < RUN / 8; i++) {
            const uint8_t *p = in + 8 * i;
            sums.eights[i] += (Words8){p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]} * taps->weights[t];
        }
#else
        for (int i = 0; i < RUN; i++) sums.each[i] += in[i] * taps->weights[t];
#endif
    for (int i = 0; i < RUN; i++) out[i] = clamp_byte(sums.each[i] >> WEIGHT_BITS);
}

/* 16 x 16 bytes. Interleaving the upper rows with the lower ones four times over transposes them. */
VECTORISED void transpose(const uint8_t *restrict in, int64_t in_pitch, uint8_t *restrict out, int64_t out_pitch) {
    Bytes16 rows[5][16];
    for (int i = 0; i < 16; i++) memcpy(&rows[0][i], in + i * in_pitch, 16);
#pragma GCC unroll 32
    for (int n = 0; n < 32; n++) {
        const Bytes16 a = rows[n / 8][n % 8], b = rows[n / 8][n % 8 + 8];
#define ZIP(i) a[i], b[i], a[i + 1], b[i + 1], a[i + 2], b[i + 2], a[i + 3], b[i + 3]
        rows[n / 8 + 1][n % 8 * 2] = (Bytes16){ZIP(0), ZIP(4)};
        rows[n / 8 + 1][n % 8 * 2 + 1] = (Bytes16){ZIP(8), ZIP(12)};
    }
    for (int i = 0; i < 16; i++) memcpy(out + i * out_pitch, &rows[4][i], 16);
}

/* Scales a box of RGB pixels to height x width, across and then down. `radius` is 1 for bilinear, 2 for bicubic.
 * A strip of rows is turned on its side, so that the pass across also sums whole vectors. Returns -1 without memory. */
int64_t antialias(const uint8_t *pixels, int64_t rows, int64_t columns, int64_t pitch, float left, float top,
                  float right, float bottom, int64_t radius, uint8_t *target, int64_t height, int64_t width) {
    const int64_t wide = (columns + STRIP - 1) / STRIP * RUN, narrow = (width + STRIP - 1) / STRIP * RUN;
    Taps *across = malloc((width + height) * sizeof(Taps) + 2 * STRIP * wide + (2 * STRIP + rows) * narrow);
    if (!across) return -1;
    Taps *down = across + width;
    uint8_t *strip = (uint8_t *)(down + height), *turned = strip + STRIP * wide, *blended = turned + STRIP * wide;
    uint8_t *narrowed = blended + STRIP * narrow;
    memset(strip, 0, narrowed - strip);
    plan_taps(across, width, left, right, columns, radius);
    plan_taps(down, height, top, bottom, rows, radius);
    for (int64_t y = 0; y < rows; y += STRIP) {
        for (int64_t i = 0; i < fewer(STRIP, rows - y); i++)
            memcpy(strip + i * wide, pixels + (y + i) * pitch, 3 * columns);
        for (int64_t x = 0; x < wide; x += STRIP) transpose(strip + x, wide, turned + x * STRIP, STRIP);
        for (int64_t x = 0; x < width; x++) blend(turned, RUN, across + x, blended + x * RUN);
        for (int64_t x = 0; x < narrow; x += STRIP)
            transpose(blended + x * STRIP, STRIP, narrowed + y * narrow + x, narrow);
    }
    for (int64_t y = 0; y < height; y++) {
        for (int64_t x = 0; x < narrow; x += RUN) blend(narrowed + x, narrow, down + y, blended + x);
        memcpy(target + y * 3 * width, blended, 3 * width);
    }
    free(across);
    return 0;
}

/* BT.601 with limited range, in 20 bits. `in` holds Y, U and V in a word each; `out` gets R, G, B. */
VECTORISED void yuv_to_rgb(const uint32_t *restrict in, uint8_t *restrict out, int64_t count) {
#define FIXED(factor) (int32_t)(factor * (1 << 20))
    for (int64_t i = 0; i < count; i++) {
        const int32_t y = (in[i] & 255) - 16, u = (in[i] >> 8 & 255) - 128, v = (in[i] >> 16) - 128;
        const int32_t grey = (y > 0 ? y : 0) * FIXED(1.164) + FIXED(0.5);
        out[3 * i] = clamp_byte((grey + FIXED(1.596) * v) >> 20);
        out[3 * i + 1] = clamp_byte((grey - FIXED(0.813) * v - FIXED(0.391) * u) >> 20);
        out[3 * i + 2] = clamp_byte((grey + FIXED(2.018) * u) >> 20);
    }
}

/* The RGB of the middle `middle` x `middle` pixels of each `step` x `step` of an NV12 frame. */
int64_t sample_nv12(const uint8_t *frame, int64_t rows, int64_t columns, int64_t step, int64_t middle,
                    uint8_t *target) {
    const int64_t first = (step - middle) / 2, width = columns / step * middle;
    uint32_t *picked = malloc(4 * width);
    if (!picked) return -1;
    for (int64_t row = 0; row < rows / step * middle; row++, target += 3 * width) {
        const int64_t y = row / middle * step + first + row % middle;
        const uint8_t *luma = frame + y * columns, *chroma = frame + (rows + y / 2) * columns;
        for (int64_t part = 0; part < middle; part++)
            for (int64_t i = part, x = first + part; i < width; i += middle, x += step) {
                uint16_t uv;
                memcpy(&uv, chroma + (x & ~1), 2);
                picked[i] = luma[x] | uv << 8; /* little-endian */
            }
        yuv_to_rgb(picked, target, width);
    }
    free(picked);
    return 0;
}
