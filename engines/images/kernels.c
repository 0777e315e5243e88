/* The hot cases of pre- and post-processing. compiled.py checks every size before a call.
 * The NumPy code in inputs.py, head.py, candidates.py, nms.py and results.py defines what comes out. */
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

/* Letterboxes `pixels` times `gain`. The target is never read, and each of its rows is one sequential run of stores.
 * Returns -1 without memory. */
int64_t write_hwc4(const uint8_t *pixels, int64_t rows, int64_t columns, int64_t bgr, int64_t top, int64_t left,
                   uint8_t *target, int64_t height, int64_t width, int64_t pitch, int64_t fp16, float gain) {
    uint8_t *border = malloc(8 * width);
    if (!border) return -1;
    uint8_t *picture = border + 4 * width;
    for (int64_t i = 0; i < 8 * width; i++) border[i] = i % 4 < 3 ? BORDER_GREY : 0;
    for (int64_t y = 0; y < height; y++, target += pitch) {
        int inside = top <= y && y < top + rows;
        if (inside) spread(pixels + (y - top) * columns * 3, picture + 4 * left, columns, bgr);
        if (fp16) encode_fp16(inside ? picture : border, (uint16_t *)target, 4 * width, gain);
        else encode_int8(inside ? picture : border, target, 4 * width, gain);
    }
    free(border);
    return 0;
}

VECTORISED void encode_fp32(const uint32_t *restrict in, float *restrict out, int64_t count, int channel, float gain) {
    for (int64_t i = 0; i < count; i++) out[i] = (int32_t)(in[i] >> 8 * channel & 255) * gain; /* little-endian */
}

/* The same into three FP32 planes with no padding. */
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
    const float *geometry; /* 6 x positions, as in head.py */
    const uint8_t *wanted; /* a flag for each class, or NULL for all */
    int64_t positions, classes, multi_label, max_candidates, max_det, bytes_per_lone_read;
    float floor, conf, iou;
    double scale, border[2], source[2]; /* the letterbox: x, then y */
} Query;

typedef struct {
    const Query *query;
    float (*boxes)[4]; /* logits by position, filled only for candidates */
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
        const int64_t channel = passing[i] / area * fields, cell = passing[i] % area, lane = channel % lanes;
        const int64_t y = cell / level->width, x = cell % level->width;
        const uint8_t *in = memory + channel / lanes * block + y * level->pitch + x * pixel;
        if (lanes == 1) {
            widen(in, item, block / item, values, fields);
        } else {
            for (int64_t b = 0; b * lanes < lane + fields; b++) memcpy(stored + b * pixel, in + b * block, pixel);
            widen(stored + lane * item, item, 1, values, fields);
        }
        consider(found, start + passing[i], values);
    }
    free(passing);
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
        for (int axis = 0; axis < 2; axis++) {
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
            row[i] = lesser(greater((box[i] - query->border[i % 2]) / query->scale, 0), query->source[i % 2]);
        row[4] = float_of(key >> 32);
        row[5] = box[5];
        visible += row[2] > row[0] && row[3] > row[1]; /* not wholly in the letterbox's border */
    }
    return visible;
}

/* Searches the levels, or a shortlist of `rows` positions and their logits. Fills up to max_det rows of `out` with
 * x1, y1, x2, y2, score, class, and returns how many, or -1 without memory. */
int64_t detect(const Query *query, const Level *levels, int64_t level_count, const int64_t *positions,
               const float *logits, int64_t rows, float (*out)[6]) {
    /* Room for the worst case costs nothing: pages that are not touched are never mapped. */
    const int64_t room = (level_count ? query->positions : rows) * (query->multi_label ? query->classes : 1);
    uint64_t *keys = malloc(8 * room + 16 * query->positions + 24 * query->max_det);
    if (!keys) return -1;
    Candidates found = {query, (void *)(keys + room), keys, 0};
    int64_t status = 0;
    for (int64_t i = 0, start = 0; i < level_count && !status; i++) {
        status = search_level(&found, levels + i, start);
        start += levels[i].anchors * levels[i].height * levels[i].width;
    }
    for (int64_t i = 0; i < rows; i++) consider(&found, positions[i], logits + i * (BOX_FIELDS + query->classes));
    if (!status) status = select_boxes(&found, (float *)(found.boxes + query->positions), out);
    free(keys);
    return status;
}
