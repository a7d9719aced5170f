/* The ping-pong of bare.c through evfab's C API: the same messages, warm-up, pinning and JSON.
 * usage: through_evfab PROVIDER SIZE SECONDS      build: cc -O2 through_evfab.c $(pkg-config --cflags --libs evfab) */
#define _GNU_SOURCE
#include "timing.h"
#include <evfab.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BATCH = 64, PATIENCE_SECONDS = 30 };

static evfab_transport *transport;
static evfab_channel *channel;
static evfab_pool *pool;
static size_t size;

static int must(int result) {
    if (result < 0) fprintf(stderr, "%s\n", evfab_error_message(evfab_last_error())), exit(1);
    return result;
}

/* Polls until an event of this kind has come, and releases the buffers of others. */
static evfab_event await(evfab_event_kind kind) {
    evfab_event events[BATCH], found = {0};
    while (!found.kind)
        for (int n = 0, count = must(evfab_poll(transport, events, BATCH)); n < count; n++) {
            if (events[n].error) fprintf(stderr, "%s\n", evfab_error_message(events[n].error)), exit(1);
            if (events[n].kind == kind) found = events[n];
            else evfab_buffer_release(events[n].buffer);
        }
    return found;
}

static void throw_ball(evfab_buffer *caught) {
    must(evfab_send(channel, evfab_pool_take(pool), size, 0));
    if (caught) must(evfab_receive(channel, caught, 0));
}

static evfab_buffer *catch_ball(void) { return await(EVFAB_EVENT_RECEIVED).buffer; }

static void open_link(const char *provider, int side_channel[2], int listens) {
    evfab_options options = EVFAB_INIT(evfab_options);
    char address[64] = "";
    options.provider = provider;
    options.flags = EVFAB_OPEN_BUSY_POLL;
    must(evfab_open(&options, &transport));
    must(evfab_pool_new(transport, 8, size, &pool));
    if (listens) {
        evfab_acceptor *acceptor;
        must(evfab_listen(transport, "127.0.0.1:0", 0, &acceptor));
        snprintf(address, sizeof address, "%s", evfab_acceptor_address(acceptor));
        if (write(side_channel[1], address, sizeof address) < 0) exit(1);
        must(evfab_accept(acceptor, await(EVFAB_EVENT_REQUEST).request, NULL, &channel));
    } else {
        close(side_channel[1]);
        if (read(side_channel[0], address, sizeof address) <= 0) exit(1);
        must(evfab_connect(transport, address, NULL, &channel));
    }
    await(EVFAB_EVENT_CONNECTED);
    for (int n = 0; n < 2; n++) must(evfab_receive(channel, evfab_pool_take(pool), 0));
}

/* The clock is read just after each send, while the message travels. */
static void drive(int64_t duration) {
    static struct histogram trips;
    throw_ball(NULL);
    int64_t start = now(), last;
    do throw_ball(catch_ball());
    while ((last = now()) - start < duration / 10);
    for (start = last; last - start < duration;) {
        throw_ball(catch_ball());
        int64_t time = now();
        record(&trips, time - last);
        last = time;
    }
    print_round_trips(&trips, size, last - start);
}

int main(int argc, char **argv) {
    int ends[2];
    if (argc != 4 || atol(argv[2]) < 1 || !(atof(argv[3]) >= 1e-6) || pipe(ends))
        return fputs("usage: through_evfab PROVIDER SIZE SECONDS\n", stderr), 2;
    size = atol(argv[2]);
    pid_t peer = fork();
    if (peer < 0) return perror("fork"), 1;
    if (!peer) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        pin(1);
        open_link(argv[1], ends, 1);
        for (;;) throw_ball(catch_ball());
    }
    alarm(1.1 * atof(argv[3]) + PATIENCE_SECONDS);
    pin(0);
    open_link(argv[1], ends, 0);
    drive(atof(argv[3]) * 1e9);
    fflush(stdout);
    kill(peer, SIGTERM);
    waitpid(peer, NULL, 0);
}
