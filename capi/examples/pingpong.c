// A client and a server send a message back and forth. The same two functions run as programs on simulated
// nodes, and as threads on libfabric.
//
//     cc pingpong.c $(pkg-config --cflags --libs evfab) && ./a.out [sim | PROVIDER]
//
// With no argument it runs on the simulator, and then on tcp if libfabric is there.

#include <evfab.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { ROUND_TRIPS = 1001, MESSAGE_SIZE = 64 };
#define MILLISECOND UINT64_C(1000000)

#define TRY(call)                      \
    do {                               \
        const int result = (call);     \
        if (result < 0) return result; \
    } while (0)

// What the two sides know of each other.
struct run {
    const char *provider;
    char address[64];
    // 1 once `address` is set, and -1 if the server cannot listen.
    atomic_int has_address;
    char server_error[512];
    double microseconds;
};

// All that one side has, so that one function can free it however the side ends.
struct side {
    evfab_transport *transport;
    evfab_pool *pool;
    evfab_acceptor *acceptor;
    evfab_channel *channel;
};

static evfab_status open_side(const struct run *run, struct side *side) {
    evfab_options options = EVFAB_INIT(evfab_options);
    options.provider = run->provider;
    TRY(evfab_open(&options, &side->transport));
    return evfab_pool_new(side->transport, 4, MESSAGE_SIZE, &side->pool);
}

static evfab_status free_side(struct side *side, evfab_status outcome) {
    evfab_channel_free(side->channel);
    evfab_acceptor_free(side->acceptor);
    evfab_pool_free(side->pool);
    evfab_transport_free(side->transport);
    return outcome;
}

// Waits for an event of this kind, and returns the buffers of others to their pool.
static evfab_status await(const struct side *side, evfab_event_kind kind, evfab_event *event) {
    for (;;) {
        const int count = evfab_poll(side->transport, event, 1);
        TRY(count);
        if (count == 0) {
            TRY(evfab_wait(side->transport, EVFAB_FOREVER));
            continue;
        }
        if (event->kind == kind && event->status == EVFAB_OK) return EVFAB_OK;
        evfab_buffer_release(event->buffer);
        evfab_request_free(event->request);
        if (event->kind == EVFAB_EVENT_CLOSED) {
            evfab_fail(evfab_error_message(event->error));
            return event->status == EVFAB_PEER_CLOSED ? EVFAB_PEER_CLOSED : EVFAB_FAILED;
        }
    }
}

// A buffer that is not posted is still ours.
static evfab_status send_or_release(const struct side *side, evfab_buffer *buffer, size_t len) {
    const evfab_status status = evfab_send(side->channel, buffer, len, 0);
    if (status != EVFAB_OK) evfab_buffer_release(buffer);
    return status;
}

static evfab_status serve(struct run *run, struct side *side) {
    evfab_event event;
    evfab_info info = EVFAB_INIT(evfab_info);
    TRY(open_side(run, side));
    TRY(evfab_transport_info(side->transport, &info));
    snprintf(run->address, sizeof run->address, strchr(info.local_ip, ':') ? "[%s]:0" : "%s:0", info.local_ip);
    TRY(evfab_listen(side->transport, run->address, 0, &side->acceptor));
    snprintf(run->address, sizeof run->address, "%s", evfab_acceptor_address(side->acceptor));
    run->has_address = 1;

    TRY(await(side, EVFAB_EVENT_REQUEST, &event));
    TRY(evfab_accept(side->acceptor, event.request, NULL, &side->channel));
    TRY(evfab_receive_from(side->channel, side->pool, 1));
    evfab_status status;
    while ((status = await(side, EVFAB_EVENT_RECEIVED, &event)) == EVFAB_OK) {
        TRY(send_or_release(side, event.buffer, event.len));
    }
    return status == EVFAB_PEER_CLOSED ? EVFAB_OK : status;
}

static evfab_status call(struct run *run, struct side *side) {
    evfab_event event;
    TRY(open_side(run, side));
    while (run->has_address == 0) TRY(evfab_sleep(MILLISECOND));
    if (run->has_address < 0) return evfab_fail(run->server_error);
    TRY(evfab_connect(side->transport, run->address, NULL, &side->channel));
    TRY(await(side, EVFAB_EVENT_CONNECTED, &event));

    const uint64_t start = evfab_now(side->transport);
    for (int trip = 0; trip < ROUND_TRIPS; trip++) {
        char ping[MESSAGE_SIZE];
        const size_t len = (size_t) snprintf(ping, sizeof ping, "ping %d", trip);
        TRY(evfab_receive(side->channel, evfab_pool_take(side->pool), 0));
        evfab_buffer *buffer = evfab_pool_take(side->pool);
        if (!buffer) return EVFAB_EXHAUSTED;
        memcpy(evfab_buffer_data(buffer), ping, len);
        TRY(send_or_release(side, buffer, len));

        TRY(await(side, EVFAB_EVENT_RECEIVED, &event));
        const bool is_same = event.len == len && memcmp(evfab_buffer_data(event.buffer), ping, len) == 0;
        evfab_buffer_release(event.buffer);
        if (!is_same) return evfab_fail("another message came back");
    }
    run->microseconds = (double) (evfab_now(side->transport) - start) / 1e3 / ROUND_TRIPS;
    TRY(evfab_close(side->channel, 10000 * MILLISECOND));
    return await(side, EVFAB_EVENT_CLOSED, &event);
}

static evfab_status server(void *run) {
    struct side side = {0};
    return free_side(&side, serve(run, &side));
}

static evfab_status client(void *run) {
    struct side side = {0};
    return free_side(&side, call(run, &side));
}

static evfab_status simulate(evfab_sim *sim, struct run *run) {
    TRY(evfab_sim_add_node(sim, "server"));
    TRY(evfab_sim_add_node(sim, "client"));
    TRY(evfab_sim_spawn(sim, "server", server, run, 0));
    TRY(evfab_sim_spawn(sim, "client", client, run, 0));
    return evfab_sim_run(sim);
}

static evfab_status on_simulator(void) {
    struct run run = {0};
    evfab_sim *sim;
    TRY(evfab_sim_new(NULL, &sim));
    const evfab_status status = simulate(sim, &run);
    evfab_sim_free(sim);
    TRY(status);
    printf("sim: %d round trips, each of %.1f us in virtual time\n", ROUND_TRIPS, run.microseconds);
    return EVFAB_OK;
}

static void *server_thread(void *user) {
    struct run *run = user;
    if (server(run) != EVFAB_OK) {
        // The last error is this thread's own.
        snprintf(run->server_error, sizeof run->server_error, "%s", evfab_error_message(evfab_last_error()));
        run->has_address = -1;
    }
    return NULL;
}

static evfab_status on_fabric(const char *provider) {
    // Static, as the server may still wait for a client that has failed.
    static struct run run;
    run.provider = provider;
    pthread_t thread;
    if (pthread_create(&thread, NULL, server_thread, &run) != 0) return evfab_fail("there is no thread");
    TRY(client(&run));
    pthread_join(thread, NULL);
    if (run.has_address < 0) return evfab_fail(run.server_error);
    printf("%s: %d round trips, each of %.1f us with sleeps\n", provider, ROUND_TRIPS, run.microseconds);
    return EVFAB_OK;
}

int main(int argc, char **argv) {
    evfab_status status = argc < 2 || strcmp(argv[1], "sim") == 0 ? on_simulator() : on_fabric(argv[1]);
    if (argc < 2 && status == EVFAB_OK && (status = on_fabric("tcp")) == EVFAB_UNAVAILABLE) {
        printf("tcp is skipped: %s\n", evfab_error_message(evfab_last_error()));
        return 0;
    }
    if (status != EVFAB_OK) fprintf(stderr, "pingpong: %s\n", evfab_error_message(evfab_last_error()));
    return status != EVFAB_OK;
}
