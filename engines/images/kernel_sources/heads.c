/* A detector's head to boxes, for engines/tasks/yolo/compiled_head.py. */
#include "common.h"

enum { OBJECTNESS = 4, BOX_FIELDS = 5, ROWS_AHEAD = 2 };
enum { NO_MEMORY = -1, POSITION_OUTSIDE = -2 };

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

static inline float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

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

/* Read as unsigned numbers, the bits of positive floats come first, and those of negative ones rise as they fall. So
 * at least every logit over the floor has bits up to this bound, and none needs converting. */
static uint32_t passing_bits(float floor, int64_t item) {
    const float depth = floor < 0 ? -floor : 0;
    return item == 4 ? 0x80000000 | bits_of(depth) : 0x8001 + (bits_of(lesser(depth, 65504) * 0x1p-112f) >> 13);
}

/* Appends the cells of an anchor whose objectness may pass. `staged` has room for a row. */
static uint32_t *passing_objectness(const Level *level, int64_t anchor, int64_t channel, uint32_t bound,
                                    uint8_t *staged, uint32_t *passing) {
    const int64_t lanes = level->lanes, width = level->width, pitch = level->pitch, lane = channel % lanes;
    const uint8_t *row = level->memory + channel / lanes * level->height * pitch;
    for (int64_t y = 0; y < level->height; y++, row += pitch) {
        const void *in = level->uncached ? memcpy(staged, row, pitch) : row;
        const uint32_t first = (anchor * level->height + y) * width;
        for (int64_t x = 0; x < width; x++) {
            __builtin_prefetch(row + ROWS_AHEAD * pitch + x * lanes * level->item, 0, 0);
            const int64_t at = x * lanes + lane;
            if ((level->item == 4 ? ((const uint32_t *)in)[at] : ((const uint16_t *)in)[at]) <= bound)
                *passing++ = first + x;
        }
    }
    return passing;
}

/* Uncached memory is only copied from: whole rows for objectness, then whole pixels or, if that is cheaper, all. */
static int search_level(Candidates *found, const Level *level, int64_t start) {
    const int64_t fields = BOX_FIELDS + found->query->classes, lanes = level->lanes, item = level->item;
    const int64_t area = level->height * level->width, block = level->height * level->pitch, pixel = lanes * item;
    const size_t span = (fields + 2 * lanes - 2) / lanes; /* the most blocks that hold one position's fields */
    const size_t copy_size = level->uncached ? level->blocks * block : 0;
    uint32_t *passing = malloc(4 * (level->anchors * area + fields) + span * pixel + copy_size), *end = passing;
    if (!passing) return NO_MEMORY;
    float *values = (float *)passing + level->anchors * area;
    uint8_t *stored = (uint8_t *)(values + fields), *copy = stored + span * pixel;
    const uint32_t bound = passing_bits(found->query->floor, item);
    for (int64_t anchor = 0; anchor < level->anchors; anchor++)
        end = passing_objectness(level, anchor, anchor * fields + OBJECTNESS, bound, copy, end);
    const int64_t count = end - passing;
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

typedef struct { /* positions of 4 or 8 bytes, and for each a row of logits in FP16 (item 2) or FP32 (item 4) */
    const uint8_t *positions, *logits;
    int64_t count, position_item, item;
} Shortlist;

static int search_rows(Candidates *found, const Shortlist *rows) {
    const int64_t fields = BOX_FIELDS + found->query->classes, item = rows->item;
    float *values = malloc(4 * (fields + rows->count));
    if (!values) return NO_MEMORY;
    float *objectness = values + fields;
    int status = 0;
    widen(rows->logits + OBJECTNESS * item, item, fields, objectness, rows->count);
    for (int64_t i = 0; i < rows->count && !status; i++) {
        if (!(objectness[i] > found->query->floor)) continue;
        const int64_t position = rows->position_item == 4 ? ((const int32_t *)rows->positions)[i]
                                                          : ((const int64_t *)rows->positions)[i];
        widen(rows->logits + i * fields * item, item, 1, values, fields);
        if (0 <= position && position < found->query->positions) consider(found, position, values);
        else status = POSITION_OUTSIDE;
    }
    free(values);
    return status;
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

/* Room for the worst case costs nothing: pages that are not touched are never mapped. */
static Candidates new_candidates(const Query *query, int64_t rows) {
    const int64_t room = rows * (query->multi_label ? query->classes : 1);
    uint64_t *keys = malloc(8 * room + 16 * query->positions + 24 * query->max_det);
    return (Candidates){query, keys ? (void *)(keys + room) : NULL, keys, 0};
}

/* Unless the search has failed, fills up to max_det rows of `out` with x1, y1, x2, y2, score, class, and returns how
 * many. Frees the candidates. */
static int conclude(Candidates *found, int status, float (*out)[6]) {
    if (!status) status = select_boxes(found, (float *)(found->boxes + found->query->positions), out);
    free(found->keys);
    return status;
}

int detect_in_levels(const Level *levels, int level_count, const Query *query, float (*out)[6]) {
    Candidates found = new_candidates(query, query->positions);
    int status = found.keys ? 0 : NO_MEMORY;
    for (int64_t i = 0, start = 0; i < level_count && !status; i++) {
        status = search_level(&found, levels + i, start);
        start += levels[i].anchors * levels[i].height * levels[i].width;
    }
    return conclude(&found, status, out);
}

int detect_in_shortlist(const Shortlist *rows, const Query *query, float (*out)[6]) {
    Candidates found = new_candidates(query, rows->count);
    return conclude(&found, found.keys ? search_rows(&found, rows) : NO_MEMORY, out);
}

/* ---- An anchor-free head to boxes ---- */

typedef struct {
    Level boxes, scores, objectness; /* the last has no memory where the head has none */
    const float *bin_values;         /* where there are several bins */
    int64_t bins;                    /* of each side's distance; 0 for YOLOX's offsets */
    double stride;
} GridLevel;

enum { CHUNK = 4096, GROUP = 64 }; /* bytes: what is compared across the blocks at once, and then skipped at once */

/* By `passing_bits`, the least bits of a cell tell whether any of its logits may be over the floor. */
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
    const uint32_t bound = passing_bits(floor, item);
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
    if (!cells) return NO_MEMORY;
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

/* For a query without geometry. */
int detect_on_grid(const GridLevel *levels, int level_count, const Query *query, float (*out)[6]) {
    Candidates found = new_candidates(query, query->positions);
    int status = found.keys ? 0 : NO_MEMORY;
    for (int64_t i = 0, start = 0; i < level_count && !status; i++) {
        status = search_grid_level(&found, levels + i, start);
        start += levels[i].boxes.height * levels[i].boxes.width;
    }
    return conclude(&found, status, out);
}
