/* Counts of times in nanoseconds, to one part in a thousand. */
#include <stdint.h>

enum { STEP_BITS = 10, OCTAVES = 32 };

struct histogram {
    long total;
    uint32_t counts[OCTAVES][2 << STEP_BITS];
};

static inline void record(struct histogram *h, uint64_t nanos) {
    int octave = 63 - __builtin_clzll(nanos | 1 << STEP_BITS) - STEP_BITS;
    h->counts[octave][nanos >> octave]++;
    h->total++;
}

static inline uint64_t quantile(const struct histogram *h, double share) {
    long seen = 0;
    for (int octave = 0; octave < OCTAVES; octave++)
        for (uint64_t step = 0; step < 2 << STEP_BITS; step++)
            if ((seen += h->counts[octave][step]) >= share * h->total) return step << octave;
    return 0;
}
