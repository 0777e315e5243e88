/* Boxes as the JSON of a reply, for engines/tasks/yolo/compiled_boxes.py. Detect.reply defines what comes out. */
#include "common.h"

/* units / 10 ^ decimals, with no zeros at the end but one behind the point. */
static char *put_decimal(char *out, uint64_t units, int decimals) {
    char reversed[64];
    int count = 0;
    while (decimals > 1 && units % 10 == 0) units /= 10, decimals--;
    for (; units || count <= decimals; units /= 10) reversed[count++] = '0' + units % 10;
    while (count) {
        if (count == decimals) *out++ = '.';
        *out++ = reversed[--count];
    }
    return out;
}

/* The fewest decimals that read back as the same FP32, for a score from 0 to 1. The least FP32 has 45. */
static char *put_score(char *out, float score) {
    int decimals = 1;
    double scale = 10;
    while (decimals < 54 && (float)(rint(score * scale) / scale) != score) decimals++, scale *= 10;
    return put_decimal(out, rint(score * scale), decimals);
}

static char *put(char *out, const char *text, size_t size) { return (char *)memcpy(out, text, size) + size; }

/* Joins the objects of `count` rows from a search with commas. A class's opening runs up to the score's value.
 * `out` has room for the longest opening and 160 bytes for each row. */
void describe_boxes(const float (*rows)[6], int count, const char *const *openings, char *out) {
    for (int i = 0; i < count; i++) {
        const char *opening = openings[(int64_t)rows[i][5]];
        if (i) *out++ = ',';
        out = put(put_score(put(out, opening, strlen(opening)), rows[i][4]), ",\"box\":", 7);
        for (int side = 0; side < 4; side++) {
            *out++ = side ? ',' : '[';
            out = put_decimal(out, rint(rows[i][side] * 100.0), 2);
        }
        out = put(out, "]}", 2);
    }
}
