/* A classifier's best classes, for engines/tasks/ranking.py. */
#include "common.h"

/* Writes the best `limit` of `count` values, best first and the lower class first among equals; with `softmax`, as
 * their shares. `limit` is from 1 to `count`. Returns -1, with nothing of use written, if a value is not finite. */
int best_classes(const float *values, int count, int softmax, int limit, int64_t *class_ids, float *scores) {
    for (int id = 0; id < count; id++) {
        const float value = values[id];
        if (!isfinite(value)) return -1;
        if (id >= limit && value <= scores[limit - 1]) continue;
        int place = fewer(id, limit - 1);
        for (; place && scores[place - 1] < value; place--)
            scores[place] = scores[place - 1], class_ids[place] = class_ids[place - 1];
        scores[place] = value, class_ids[place] = id;
    }
    if (softmax) {
        const float best = scores[0];
        double sum = 0;
        for (int id = 0; id < count; id++) sum += expf(values[id] - best);
        for (int place = 0; place < limit; place++) scores[place] = expf(scores[place] - best) / sum;
    }
    return 0;
}
