/* The bare libfabric loops that `evfab bench` is measured against: the same messages, windows and
 * pinning, and the same JSON.
 * usage: bare pingpong|stream PROVIDER SIZE SECONDS [LOCAL_IP]      build: cc -O2 bare.c -lfabric */
#include "connection.h"
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 64, INJECT_RUN = 31 };

static struct connection link_;
static size_t size, window;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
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

static int can_inject(void) { return size <= link_.info->tx_attr->inject_size; }
static char *slot(size_t index) { return link_.memory + index * size; }
static void post_receives(size_t count) { while (count--) post_receive(&link_, slot(count), size); }

/* Returns how many completions the send will have. */
static int throw_ball(char *caught) {
    if (can_inject()) MUST(fi_inject(link_.ep, slot(2), size, FI_ADDR_UNSPEC));
    else post_send(&link_, slot(2), size);
    if (caught) post_receive(&link_, caught, size);
    return !can_inject();
}

static char *catch_ball(int sends) {
    struct fi_cq_msg_entry entries[BATCH];
    char *caught = NULL;
    while (!caught || sends)
        for (long n = next_completions(&link_, entries, BATCH); n--;)
            if (entries[n].flags & FI_RECV) caught = entries[n].op_context;
            else sends--;
    return caught;
}

static void serve_pingpong(void) {
    post_receives(2);
    for (int sends = 0;;) sends = throw_ball(catch_ball(sends));
}

static void drive_pingpong(double seconds) {
    char *caught = NULL;
    long trips = 0;
    post_receives(2);
    for (double end = now() + seconds / 10; now() < end;) caught = catch_ball(throw_ball(caught));
    double start = now(), last = start;
    for (; last - start < seconds; last = now(), trips++) caught = catch_ball(throw_ball(caught));
    printf("{\"size\":%zu,\"round_trips\":%ld,\"half_rtt_us\":%.4f}\n", size, trips, (last - start) * 1e6 / 2 / trips);
}

/* The receiver counts, from its first message on. */
static void receive_stream(double seconds) {
    struct fi_cq_msg_entry entries[BATCH];
    long messages = -1;
    double start = 0, last = 0;
    post_receives(window);
    while (last - start < seconds) {
        long count = next_completions(&link_, entries, BATCH);
        for (long n = 0; n < count; n++) post_receive(&link_, entries[n].op_context, size);
        last = now();
        if (messages < 0) start = last, messages = 0;
        else messages += count;
    }
    double rate = messages / (last - start);
    printf("{\"size\":%zu,\"messages\":%ld,\"msgs_per_s\":%.1f,\"gbit_per_s\":%.4f}\n", size, messages, rate, rate * size * 8e-9);
}

/* tcp queues injected messages without bound, so each run of them ends in a send that completes. */
static void send_run(char *buffer) {
    for (int n = 0; can_inject() && n < INJECT_RUN; n++) MUST(fi_inject(link_.ep, buffer, size, FI_ADDR_UNSPEC));
    post_send(&link_, buffer, size);
}

static void send_stream(void) {
    struct fi_cq_msg_entry entries[BATCH];
    for (size_t index = 0; index < (can_inject() ? 2 : window); index++) send_run(slot(index));
    for (;;)
        for (long n = 0, count = next_completions(&link_, entries, BATCH); n < count; n++) send_run(entries[n].op_context);
}

int main(int argc, char **argv) {
    int is_stream = argc > 1 && !strcmp(argv[1], "stream"), ports[2];
    if (argc < 5 || (!is_stream && strcmp(argv[1], "pingpong")) || atol(argv[3]) < 1)
        return fputs("usage: bare pingpong|stream PROVIDER SIZE SECONDS [LOCAL_IP]\n", stderr), 2;
    const char *provider = argv[2], *host = argc > 5 ? argv[5] : "127.0.0.1";
    char port[8] = "";
    size = atol(argv[3]);
    window = (2 << 20) / size;
    window = window < 2 ? 2 : window > 64 ? 64 : window;
    size_t memory_size = (window + 1) * size;

    MUST(pipe(ports));
    pid_t peer = MUST(fork());
    if (!peer) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pin(!is_stream);
        MUST(read(ports[0], port, sizeof port));
        connect_to(&link_, provider, host, port, memory_size);
        is_stream ? send_stream() : serve_pingpong();
    }
    pin(is_stream);
    snprintf(port, sizeof port, "%d", listen_on(&link_, provider, host));
    MUST(write(ports[1], port, sizeof port));
    accept_one(&link_, memory_size);
    (is_stream ? receive_stream : drive_pingpong)(atof(argv[4]));
    kill(peer, SIGKILL);
    waitpid(peer, NULL, 0);
}
