/* The clock, the CPUs and the report of a ping-pong, for each C loop. */
#include "histogram.h"
#include <sched.h>
#include <stdio.h>
#include <time.h>

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void pin(int to_last) {
    cpu_set_t set;
    int chosen = -1;
    sched_getaffinity(0, sizeof set, &set);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &set) && (to_last || chosen < 0)) chosen = cpu;
    CPU_ZERO(&set);
    CPU_SET(chosen, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static void print_round_trips(const struct histogram *trips, size_t size, int64_t nanos) {
    printf("{\"size\":%zu,\"round_trips\":%ld,\"half_rtt_us\":%.4f,\"p50_us\":%.4f,\"p99_us\":%.4f,\"p999_us\":%.4f}\n",
           size, trips->total, nanos / 2e3 / trips->total,
           quantile(trips, 0.5) / 2e3, quantile(trips, 0.99) / 2e3, quantile(trips, 0.999) / 2e3);
}
