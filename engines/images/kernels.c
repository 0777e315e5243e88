/* The hot cases of pre- and post-processing. compiled.py and scaling.py check every size before a call.
 * The Python code in fitting.py, inputs.py and engines/tasks/yolo defines what comes out. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Every aarch64 CPU has NEON. On x86 the loader picks a version for the CPU that it finds. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED static __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED static
#endif

enum { BORDER_GREY = 114, OBJECTNESS = 4, BOX_FIELDS = 5 };

typedef uint8_t Bytes16 __attribute__((vector_size(16)));

static inline uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline float lesser(float a, float b) { return a < b ? a : b; }
static inline float greater(float a, float b) { return a > b ? a : b; }
static inline float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

/* ---- A picture to a model's size ---- */

enum { STRIP = 16, RUN = 3 * STRIP, WEIGHT_BITS = 22 }; /* Pillow's precision, so that sums round as its do */

static inline uint8_t clamp_byte(int32_t value) { return value < 0 ? 0 : value > 255 ? 255 : value; }
static inline int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }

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

/* ---- Pixels into a model's input ---- */

/* RGB or BGR to R, G, B, 0. Spelt out, since compilers find this one shuffle no other way. */
VECTORISED void spread(const uint8_t *restrict in, uint8_t *restrict out, int64_t count, int64_t bgr) {
    const Bytes16 colours = {255, 255, 255, 0, 255, 255, 255, 0, 255, 255, 255, 0, 255, 255, 255, 0};
    for (; count >= 6; count -= 4, in += 12, out += 16) { /* a load reaches into the sixth pixel */
        Bytes16 v;
        memcpy(&v, in, 16);
#define PIXEL(r, g, b) v[r], v[g], v[b], v[0]
        v = colours & (bgr ? (Bytes16){PIXEL(2, 1, 0), PIXEL(5, 4, 3), PIXEL(8, 7, 6), PIXEL(11, 10, 9)}
                           : (Bytes16){PIXEL(0, 1, 2), PIXEL(3, 4, 5), PIXEL(6, 7, 8), PIXEL(9, 10, 11)});
        memcpy(out, &v, 16);
    }
    for (; count > 0; count--, in += 3, out += 4)
        memcpy(out, (uint8_t[]){in[bgr ? 2 : 0], in[1], in[bgr ? 0 : 2], 0}, 4);
}

VECTORISED void encode_fp16(const uint8_t *restrict in, uint16_t *restrict out, int64_t count, float gain) {
    gain *= 0x1p-112f; /* gives the exponent FP16's bias, so that only rounding is left */
    for (int64_t i = 0; i < count; i++) out[i] = (bits_of(in[i] * gain) + 0x1000) >> 13;
}

VECTORISED void encode_int8(const uint8_t *restrict in, uint8_t *restrict out, int64_t count, float gain) {
    for (int64_t i = 0; i < count; i++) {
        int32_t value = in[i] * gain + 0.5f;
        out[i] = value < 127 ? value : 127;
    }
}

/* For values that no one gain gives. A table holds a channel's stored values, each shifted to its lane. */
static void look_up(const uint8_t *restrict in, void *restrict out, int64_t count, int64_t fp16,
                    const uint64_t (*tables)[256]) {
    for (int64_t i = 0; i < count; i++, in += 4) {
        const uint64_t word = tables[0][in[0]] | tables[1][in[1]] | tables[2][in[2]];
        if (fp16) ((uint64_t *)out)[i] = word;
        else ((uint32_t *)out)[i] = word;
    }
}

/* Letterboxes `pixels` through `tables`, or without them times `gain`. The target is never read, and each of its rows
 * is one sequential run of stores. Returns -1 without memory. */
int64_t write_hwc4(const uint8_t *pixels, int64_t rows, int64_t columns, int64_t bgr, int64_t top, int64_t left,
                   uint8_t *target, int64_t height, int64_t width, int64_t pitch, int64_t fp16, float gain,
                   const uint64_t (*tables)[256]) {
    const int64_t size = (fp16 ? 8 : 4) * width;
    uint8_t *border = malloc(2 * size + 4 * width);
    if (!border) return -1;
    uint8_t *staged = border + size, *picture = staged + size;
    for (int64_t i = 0; i < 4 * width; i++) picture[i] = i % 4 < 3 ? BORDER_GREY : 0;
    for (int64_t y = -1; y < height; y++) { /* row -1 is the border, which is encoded once */
        uint8_t *out = y < 0 ? border : target + y * pitch;
        if (top <= y && y < top + rows) {
            spread(pixels + (y - top) * columns * 3, picture + 4 * left, columns, bgr);
        } else if (y >= 0) {
            memcpy(out, border, size);
            continue;
        }
        if (tables) {
            look_up(picture, staged, width, fp16, tables);
            memcpy(out, staged, size); /* uncached memory wants wide stores */
        } else if (fp16) {
            encode_fp16(picture, (uint16_t *)out, 4 * width, gain);
        } else {
            encode_int8(picture, out, 4 * width, gain);
        }
    }
    free(border);
    return 0;
}

VECTORISED void swap_outer_channels(const uint8_t *restrict in, uint8_t *restrict out, int64_t count) {
    for (int64_t i = 0; i < 3 * count; i += 3) out[i] = in[i + 2], out[i + 1] = in[i + 1], out[i + 2] = in[i];
}

/* The same as three bytes a pixel, for a device that normalises them itself. */
void write_pixels(const uint8_t *pixels, int64_t rows, int64_t columns, int64_t bgr, int64_t top, int64_t left,
                  uint8_t *target, int64_t height, int64_t width) {
    uint8_t *written = target;
    for (int64_t y = 0; y < rows; y++, pixels += 3 * columns) {
        uint8_t *out = target + 3 * ((top + y) * width + left);
        memset(written, BORDER_GREY, out - written);
        if (bgr) swap_outer_channels(pixels, out, columns);
        else memcpy(out, pixels, 3 * columns);
        written = out + 3 * columns;
    }
    memset(written, BORDER_GREY, target + 3 * height * width - written);
}

VECTORISED void encode_fp32(const uint32_t *restrict in, float *restrict out, int64_t count, int channel, float gain) {
    for (int64_t i = 0; i < count; i++) out[i] = (int32_t)(in[i] >> 8 * channel & 255) * gain; /* little-endian */
}

/* The same into three FP32 planes with no padding, as the pixel times `gain`. */
int64_t write_planes(const uint8_t *pixels, int64_t rows, int64_t columns, int64_t bgr, int64_t top, int64_t left,
                     float *target, int64_t height, int64_t width, float gain) {
    uint32_t *border = malloc(8 * width);
    if (!border) return -1;
    uint32_t *picture = border + width;
    for (int64_t i = 0; i < 2 * width; i++) border[i] = BORDER_GREY * 0x010101;
    for (int64_t y = 0; y < height; y++) {
        int inside = top <= y && y < top + rows;
        if (inside) spread(pixels + (y - top) * columns * 3, (uint8_t *)(picture + left), columns, bgr);
        for (int channel = 0; channel < 3; channel++)
            encode_fp32(inside ? picture : border, target + (channel * height + y) * width, width, channel, gain);
    }
    free(border);
    return 0;
}

/* ---- A YOLO head to boxes ---- */

typedef struct { /* [block][y][x][lane] of FP16 (item 2) or FP32 (item 4), with no gap between blocks */
    const uint8_t *memory;
    int64_t blocks, height, width, lanes, pitch, item, anchors, uncached;
} Level;

typedef struct {
    const float *geometry; /* 6 x positions, as in head_reader.py, or NULL where candidates have their corners */
    int64_t *kept_positions; /* room for max_det, or NULL */
    const uint8_t *wanted; /* a flag for each class, or NULL for all */
    int64_t positions, classes, multi_label, max_candidates, max_det, bytes_per_lone_read;
    float floor, conf, iou;
    double scale[2], border[2], source[2]; /* how the picture was fitted: x, then y */
} Query;

typedef struct {
    const Query *query;
    float (*boxes)[4]; /* logits or corners by position, filled only for candidates */
    uint64_t *keys, count; /* a score above the complement of position * classes + class: the greatest is the best */
} Candidates;

static inline float from_fp16(uint16_t half) {
    uint32_t bits = bits_of(float_of((half & 0x7fffu) << 13) * 0x1p112f);
    return float_of(bits | ((half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0) | (half & 0x8000u) << 16);
}

VECTORISED void widen(const uint8_t *restrict in, int64_t item, int64_t step, float *restrict out, int64_t count) {
    if (item == 4) for (int64_t i = 0; i < count; i++) out[i] = ((const float *)in)[i * step];
    else if (step == 1) for (int64_t i = 0; i < count; i++) out[i] = from_fp16(((const uint16_t *)in)[i]);
    else for (int64_t i = 0; i < count; i++) out[i] = from_fp16(((const uint16_t *)in)[i * step]);
}

VECTORISED int all_finite(const float *values, int64_t count) {
    int finite = 1;
    for (int64_t i = 0; i < count; i++) finite &= (bits_of(values[i]) & 0x7f800000) != 0x7f800000;
    return finite;
}

static void consider(Candidates *found, int64_t position, const float *logits) {
    const Query *query = found->query;
    const float *classes = logits + BOX_FIELDS, objectness = sigmoid(logits[OBJECTNESS]);
    if (!(objectness > query->conf) || !all_finite(logits, BOX_FIELDS + query->classes)) return;
    int64_t first = 0, end = query->classes;
    float floor = -INFINITY;
    if (query->multi_label) { /* a little under the least logit that can pass, to spare most classes their sigmoid */
        float least = greater(0.999f * query->conf / objectness, 0);
        floor = logf(least / (1 - least));
    } else {
        float best = classes[0];
        for (int64_t c = 1; c < end; c++)
            if (classes[c] > best) best = classes[first = c];
        end = first + 1;
    }
    for (int64_t c = first; c < end; c++) {
        if (classes[c] <= floor || (query->wanted && !query->wanted[c])) continue;
        float score = sigmoid(classes[c]) * objectness;
        if (score <= query->conf) continue;
        found->keys[found->count++] = (uint64_t)bits_of(score) << 32 | ~(uint32_t)(position * query->classes + c);
        memcpy(found->boxes[position], logits, sizeof *found->boxes);
    }
}

/* `count` channels of one cell. `stored` has room for them and two pixels more. */
static void read_cell(const Level *level, const uint8_t *memory, int64_t cell, int64_t channel, int64_t count,
                      uint8_t *stored, float *values) {
    const int64_t lanes = level->lanes, item = level->item, lane = channel % lanes, pixel = lanes * item;
    const int64_t block = level->height * level->pitch, y = cell / level->width, x = cell % level->width;
    const uint8_t *in = memory + channel / lanes * block + y * level->pitch + x * pixel;
    if (lanes == 1) {
        widen(in, item, block / item, values, count);
    } else {
        for (int64_t b = 0; b * lanes < lane + count; b++) memcpy(stored + b * pixel, in + b * block, pixel);
        widen(stored + lane * item, item, 1, values, count);
    }
}

/* Uncached memory is only copied from: whole blocks for objectness, then whole pixels or, if that is cheaper, all. */
static int search_level(Candidates *found, const Level *level, int64_t start) {
    const int64_t fields = BOX_FIELDS + found->query->classes, lanes = level->lanes, item = level->item;
    const int64_t area = level->height * level->width, block = level->height * level->pitch, pixel = lanes * item;
    const size_t span = (fields + 2 * lanes - 2) / lanes; /* the most blocks that hold one position's fields */
    const size_t copy_size = level->uncached ? level->blocks * block : 0;
    uint32_t *passing = malloc(4 * (level->anchors * area + level->width + fields) + span * pixel + copy_size);
    if (!passing) return -1;
    float *values = (float *)passing + level->anchors * area;
    uint8_t *stored = (uint8_t *)(values + level->width + fields), *copy = stored + span * pixel;
    int64_t count = 0;
    for (int64_t anchor = 0; anchor < level->anchors; anchor++) {
        const int64_t channel = anchor * fields + OBJECTNESS;
        const uint8_t *plane = level->memory + channel / lanes * block;
        if (level->uncached) plane = memcpy(copy, plane, block);
        for (int64_t y = 0; y < level->height; y++) {
            widen(plane + y * level->pitch + channel % lanes * item, item, lanes, values, level->width);
            for (int64_t x = 0; x < level->width; x++)
                if (values[x] > found->query->floor) passing[count++] = anchor * area + y * level->width + x;
        }
    }
    const uint8_t *memory = level->memory;
    if (level->uncached && count * span * found->query->bytes_per_lone_read > copy_size)
        memory = memcpy(copy, memory, copy_size);
    for (int64_t i = 0; i < count; i++) {
        read_cell(level, memory, passing[i] % area, passing[i] / area * fields, fields, stored, values);
        consider(found, start + passing[i], values);
    }
    free(passing);
    return 0;
}

static int search_rows(Candidates *found, const int64_t *positions, const uint8_t *logits, int64_t item, int64_t rows) {
    const int64_t fields = BOX_FIELDS + found->query->classes;
    float *values = malloc(4 * fields);
    if (!values) return -1;
    for (int64_t i = 0; i < rows; i++) {
        widen(logits + i * fields * item, item, 1, values, fields);
        consider(found, positions[i], values);
    }
    free(values);
    return 0;
}

static void sift_down(uint64_t *heap, uint64_t count, uint64_t at) {
    const uint64_t key = heap[at];
    for (uint64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (heap[child] <= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

/* A box is x1, y1, x2, y2, area, class. `kept` has a row of `room` for each of those. */
VECTORISED int is_suppressed(const float *box, const float *kept, int64_t room, int64_t count, float iou) {
    int suppressed = 0;
    for (int64_t i = 0; i < count; i++) {
        float width = lesser(box[2], kept[2 * room + i]) - greater(box[0], kept[i]);
        float height = lesser(box[3], kept[3 * room + i]) - greater(box[1], kept[room + i]);
        float shared = width * height, both = box[4] + kept[4 * room + i] - shared;
        suppressed |= (box[5] == kept[5 * room + i]) & (width > 0) & (height > 0) & (shared > iou * both);
    }
    return suppressed;
}

/* A heap hands out the candidates best first, so those after the last box are never sorted or decoded. */
static int64_t select_boxes(Candidates *found, float *kept, float (*out)[6]) {
    const Query *query = found->query;
    uint64_t *heap = found->keys, left = found->count;
    int64_t count = 0, visible = 0;
    for (uint64_t at = left / 2; at-- > 0;) sift_down(heap, left, at);
    for (int64_t taken = 0; left && taken < query->max_candidates && count < query->max_det; taken++) {
        const uint64_t key = heap[0];
        heap[0] = heap[--left];
        sift_down(heap, left, 0);
        const uint32_t index = ~(uint32_t)key, position = index / query->classes;
        float box[6], *row = out[visible];
        memcpy(box, found->boxes[position], sizeof *found->boxes);
        for (int axis = 0; axis < 2 && query->geometry; axis++) {
            const float *logits = found->boxes[position] + axis;
            const float *geometry = query->geometry + axis * query->positions + position;
            const float centre = sigmoid(logits[0]) * geometry[0] + geometry[4 * query->positions];
            const float root = sigmoid(logits[2]), half = root * root * geometry[2 * query->positions] / 2;
            box[axis] = centre - half;
            box[axis + 2] = centre + half;
        }
        box[4] = (box[2] - box[0]) * (box[3] - box[1]);
        box[5] = index % query->classes;
        if (is_suppressed(box, kept, query->max_det, count, query->iou)) continue;
        for (int i = 0; i < 6; i++) kept[i * query->max_det + count] = box[i];
        count++;
        for (int i = 0; i < 4; i++)
            row[i] = lesser(greater((box[i] - query->border[i % 2]) / query->scale[i % 2], 0), query->source[i % 2]);
        row[4] = float_of(key >> 32);
        row[5] = box[5];
        if (query->kept_positions) query->kept_positions[visible] = position;
        visible += row[2] > row[0] && row[3] > row[1]; /* not wholly in the letterbox's border */
    }
    return visible;
}

/* Room for the worst case costs nothing: pages that are not touched are never mapped. Free its keys. */
static Candidates new_candidates(const Query *query, int64_t rows) {
    const int64_t room = rows * (query->multi_label ? query->classes : 1);
    uint64_t *keys = malloc(8 * room + 16 * query->positions + 24 * query->max_det);
    return (Candidates){query, keys ? (void *)(keys + room) : NULL, keys, 0};
}

/* Searches the levels, or a shortlist of `rows` positions and their logits. Fills up to max_det rows of `out` with
 * x1, y1, x2, y2, score, class, and returns how many, or -1 without memory. */
int64_t detect(const Query *query, const Level *levels, int64_t level_count, const int64_t *positions,
               const uint8_t *logits, int64_t item, int64_t rows, float (*out)[6]) {
    Candidates found = new_candidates(query, level_count ? query->positions : rows);
    if (!found.keys) return -1;
    int64_t status = 0;
    for (int64_t i = 0, start = 0; i < level_count && !status; i++) {
        status = search_level(&found, levels + i, start);
        start += levels[i].anchors * levels[i].height * levels[i].width;
    }
    if (rows) status = search_rows(&found, positions, logits, item, rows);
    if (!status) status = select_boxes(&found, (float *)(found.boxes + query->positions), out);
    free(found.keys);
    return status;
}

/* ---- An anchor-free head to boxes ---- */

typedef struct {
    Level boxes, scores, objectness; /* the last has no memory where the head has none */
    const float *bin_values;         /* where there are several bins */
    int64_t bins;                    /* of each side's distance; 0 for YOLOX's offsets */
    double stride;
} GridLevel;

enum { CHUNK = 4096, GROUP = 64 }; /* bytes: what is compared across the blocks at once, and then skipped at once */

/* Read as unsigned numbers, the bits of positive floats come first, and those of negative ones rise as they fall. So
 * the least bits of a cell tell whether any of its logits is over a negative floor, with no conversion. */
#define SEARCH_BITS(type)                                                                                              \
    VECTORISED void keep_least_##type(const type *restrict in, const type *restrict ignored, type *restrict least,     \
                                      int64_t count) {                                                                 \
        if (ignored) for (int64_t i = 0; i < count; i++) least[i] = in[i] | ignored[i];                                \
        else for (int64_t i = 0; i < count; i++) least[i] = in[i] < least[i] ? in[i] : least[i];                       \
    }                                                                                                                  \
    VECTORISED int64_t next_under_##type(const type *least, int64_t at, int64_t count, type bound) {                   \
        enum { EACH = GROUP / sizeof(type) };                                                                          \
        for (; at + EACH <= count; at += EACH) {                                                                       \
            type any = 0;                                                                                              \
            for (int i = 0; i < EACH; i++) any |= least[at + i] <= bound;                                              \
            if (any) break;                                                                                            \
        }                                                                                                              \
        while (at < count && least[at] > bound) at++;                                                                  \
        return at;                                                                                                     \
    }
SEARCH_BITS(uint16_t)
SEARCH_BITS(uint32_t)

/* At least the cells in which one of `channels` is over the floor. A pixel must divide CHUNK and the pitch. */
static int64_t passing_cells(const Level *level, int64_t channels, float floor, uint32_t *cells) {
    const int64_t item = level->item, pixel = level->lanes * item, block = level->height * level->pitch;
    const float depth = floor < 0 ? -floor : 0;
    const uint32_t bound = item == 4 ? 0x80000000 | bits_of(depth)
                                     : 0x8001 + (bits_of(lesser(depth, 65504) * 0x1p-112f) >> 13);
    union { uint8_t bytes[CHUNK]; uint16_t halves[CHUNK / 2]; uint32_t words[CHUNK / 4]; } least, staged, padding;
    const int64_t used = (channels - (level->blocks - 1) * level->lanes) * item; /* of the last block's pixels */
    memset(padding.bytes, 0, CHUNK);
    for (int64_t at = 0; used < pixel && at < CHUNK; at += pixel) memset(padding.bytes + at + used, 255, pixel - used);
    int64_t count = 0;
    for (int64_t from = 0; from < block; from += CHUNK) {
        const int64_t size = fewer(CHUNK, block - from), values = size / item;
        for (int64_t b = level->blocks - 1; b >= 0; b--) {
            const void *in = level->memory + b * block + from;
            const int last = b == level->blocks - 1;
            if (level->uncached) in = memcpy(staged.bytes, in, size);
            if (item == 4) keep_least_uint32_t(in, last ? padding.words : NULL, least.words, values);
            else keep_least_uint16_t(in, last ? padding.halves : NULL, least.halves, values);
        }
        for (int64_t at = 0;; at = (at / level->lanes + 1) * level->lanes) {
            at = item == 4 ? next_under_uint32_t(least.words, at, values, bound)
                           : next_under_uint16_t(least.halves, at, values, bound);
            if (at >= values) break;
            const int64_t y = (from + at * item) / level->pitch, x = (from + at * item) % level->pitch / pixel;
            if (x < level->width) cells[count++] = y * level->width + x;
        }
    }
    return count;
}

/* The mean of a softmax over the bins. */
static float distance_of(const GridLevel *level, const float *logits) {
    const int64_t bins = level->bins;
    if (bins == 1) return logits[0];
    float most = logits[0], sum = 0, moment = 0;
    for (int64_t i = 1; i < bins; i++) most = greater(most, logits[i]);
    for (int64_t i = 0; i < bins; i++) {
        const float weight = expf(logits[i] - most);
        sum += weight;
        moment += weight * level->bin_values[i];
    }
    return moment / sum;
}

static void grid_corners(const GridLevel *level, int64_t cell, const float *values, float *box) {
    const int64_t bins = level->bins, place[2] = {cell % level->boxes.width, cell / level->boxes.width};
    for (int axis = 0; axis < 2; axis++) {
        const float centre = place[axis] + (bins ? 0.5f : values[axis]), half = bins ? 0 : expf(values[axis + 2]) / 2;
        box[axis] = (centre - (bins ? distance_of(level, values + axis * bins) : half)) * level->stride;
        box[axis + 2] = (centre + (bins ? distance_of(level, values + (axis + 2) * bins) : half)) * level->stride;
    }
}

static int search_grid_level(Candidates *found, const GridLevel *level, int64_t start) {
    const Query *query = found->query;
    const Level *parts[3] = {&level->boxes, &level->scores, &level->objectness};
    const int64_t area = level->boxes.height * level->boxes.width, box_fields = level->bins ? 4 * level->bins : 4;
    const int64_t gated = level->objectness.memory != NULL, fields = BOX_FIELDS + query->classes + box_fields;
    uint32_t *cells = malloc(4 * (area + 2 * fields) + 2 * CHUNK);
    if (!cells) return -1;
    float *logits = (float *)cells + area, *values = logits + BOX_FIELDS + query->classes;
    uint8_t *stored = (uint8_t *)(logits + fields), *copies[3] = {0};
    const int64_t count = passing_cells(parts[1 + gated], gated ? 1 : query->classes, query->floor, cells);
    const uint8_t *memory[3];
    for (int i = 0; i < 2 + gated; i++) {
        const int64_t size = parts[i]->blocks * parts[i]->height * parts[i]->pitch;
        const int64_t lone_reads = parts[i]->uncached ? count * parts[i]->blocks : 0;
        if (lone_reads * query->bytes_per_lone_read > size) copies[i] = malloc(size);
        memory[i] = copies[i] ? memcpy(copies[i], parts[i]->memory, size) : parts[i]->memory;
    }
    memset(logits, 0, 4 * OBJECTNESS);
    logits[OBJECTNESS] = 100; /* its sigmoid is 1 */
    for (int64_t i = 0; i < count; i++) {
        const uint64_t before = found->count;
        if (gated) read_cell(parts[2], memory[2], cells[i], 0, 1, stored, logits + OBJECTNESS);
        read_cell(parts[1], memory[1], cells[i], 0, query->classes, stored, logits + BOX_FIELDS);
        consider(found, start + cells[i], logits);
        if (found->count == before) continue;
        read_cell(parts[0], memory[0], cells[i], 0, box_fields, stored, values);
        grid_corners(level, cells[i], values, found->boxes[start + cells[i]]);
        if (!all_finite(found->boxes[start + cells[i]], 4)) found->count = before;
    }
    for (int i = 0; i < 3; i++) free(copies[i]);
    free(cells);
    return 0;
}

/* As `detect`, for a query without geometry. */
int64_t detect_on_grid(const Query *query, const GridLevel *levels, int64_t level_count, float (*out)[6]) {
    Candidates found = new_candidates(query, query->positions);
    int64_t status = found.keys ? 0 : -1;
    for (int64_t i = 0, start = 0; i < level_count && !status; i++) {
        status = search_grid_level(&found, levels + i, start);
        start += levels[i].boxes.height * levels[i].boxes.width;
    }
    if (!status) status = select_boxes(&found, (float *)(found.boxes + query->positions), out);
    free(found.keys);
    return status;
}
