// A consumer, which reads a builder's events in the memory that received them.
//
//     cc consumer.c $(pkg-config --cflags --libs evfab) && ./a.out [sim | PROVIDER | --name NAME]
//
// With --name it serves the builders of `evfab events --publish NAME`. Otherwise it starts a builder of its own
// on a thread. With no argument that runs on the simulator, and then on tcp if libfabric is there.

#include <evfab.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { EVENTS = 5003, PAYLOAD = 200 };
#define SECOND UINT64_C(1000000000)

struct totals {
    uint64_t events, whole, sum_of_ids, bytes;
};

static evfab_status add_block(const evfab_block *block, struct totals *totals) {
    evfab_built_event event = EVFAB_INIT(evfab_built_event);
    for (size_t index = 0; index < evfab_block_event_count(block); index++) {
        const evfab_status status = evfab_block_event(block, index, &event);
        if (status != EVFAB_OK) return status;
        totals->events++;
        totals->whole += event.integrity == EVFAB_WHOLE;
        totals->sum_of_ids += event.id;
        for (size_t place = 0; place < event.fragment_count; place++) totals->bytes += event.fragments[place].len;
    }
    return EVFAB_OK;
}

// Takes blocks until every builder has gone.
static evfab_status consume(const char *name, struct totals *totals) {
    evfab_consumer *consumer;
    evfab_block *block;
    evfab_status status = evfab_consumer_connect(name, 0, 30 * SECOND, &consumer);
    while (status == EVFAB_OK && (status = evfab_consumer_next(consumer, EVFAB_FOREVER, &block)) == EVFAB_OK && block) {
        status = add_block(block, totals);
        // Freeing it tells the builder that its events are dealt with.
        (status == EVFAB_OK ? evfab_block_free : evfab_block_abandon)(block);
    }
    evfab_consumer_free(consumer);
    return status;
}

// The rest is the builder, which as a rule is another program.

struct builder {
    const char *backend;
    char name[64];
    atomic_bool is_running, has_ended;
    evfab_status status;
    char error[512];
};

static evfab_status build(void *user) {
    struct builder *builder = user;
    evfab_transport *transport = NULL;
    evfab_config *config = NULL;
    evfab_source *source = NULL;
    evfab_sink *sink = NULL;
    evfab_node *node = NULL;

    evfab_options options = EVFAB_INIT(evfab_options);
    options.provider = builder->backend;
    evfab_info info = EVFAB_INIT(evfab_info);
    char address[64];
    const evfab_rank only = {.address = address};
    evfab_run_options run = EVFAB_INIT(evfab_run_options);
    run.ranks = &only;
    run.rank_count = 1;
    run.end_id = EVENTS;
    run.sink_timeout_ns = 30 * SECOND;
    run.flags = EVFAB_RUN_FAIL_ON_LOSS;

    evfab_status status = evfab_open(&options, &transport);
    if (status == EVFAB_OK) status = evfab_transport_info(transport, &info);
    if (status == EVFAB_OK) {
        // No other node has to find this one, so any port will do.
        snprintf(address, sizeof address, strchr(info.local_ip, ':') ? "[%s]:0" : "%s:0", info.local_ip);
        status = evfab_config_new(&run, &config);
    }
    if (status == EVFAB_OK) status = evfab_source_generator(PAYLOAD, 0, 1, 0, &source);
    if (status == EVFAB_OK) status = evfab_sink_publish(config, 0, builder->name, 0, &sink);
    if (status == EVFAB_OK) {
        status = evfab_node_new(transport, config, 0, source, sink, NULL, &node);
    } else {
        evfab_source_free(source);
    }
    if (status == EVFAB_OK) {
        builder->is_running = true;
        status = evfab_node_run(node);
    }
    evfab_node_free(node);
    evfab_config_free(config);
    evfab_transport_free(transport);
    return status;
}

static evfab_status build_in_simulator(struct builder *builder) {
    evfab_sim *sim;
    evfab_status status = evfab_sim_new(NULL, &sim);
    if (status == EVFAB_OK) status = evfab_sim_add_node(sim, "builder");
    if (status == EVFAB_OK) status = evfab_sim_spawn(sim, "builder", build, builder, 0);
    if (status == EVFAB_OK) status = evfab_sim_run(sim);
    evfab_sim_free(sim);
    return status;
}

static void *builder_thread(void *user) {
    struct builder *builder = user;
    builder->status = strcmp(builder->backend, "sim") == 0 ? build_in_simulator(builder) : build(builder);
    // The last error is this thread's own.
    snprintf(builder->error, sizeof builder->error, "%s", evfab_error_message(evfab_last_error()));
    builder->has_ended = true;
    return NULL;
}

static evfab_status with_own_builder(const char *backend) {
    struct builder builder = {.backend = backend};
    struct totals totals = {0};
    pthread_t thread;
    snprintf(builder.name, sizeof builder.name, "example-%ld", (long) getpid());
    if (pthread_create(&thread, NULL, builder_thread, &builder) != 0) return evfab_fail("there is no thread");
    while (!builder.is_running && !builder.has_ended) evfab_sleep(SECOND / 1000);
    const evfab_status status = builder.is_running ? consume(builder.name, &totals) : EVFAB_OK;
    pthread_join(thread, NULL);
    if (builder.status != EVFAB_OK) {
        evfab_fail(builder.error);
        return builder.status;
    }
    if (status != EVFAB_OK) return status;
    const uint64_t count = EVENTS;
    if (totals.whole != count || totals.sum_of_ids != count * (count - 1) / 2 || totals.bytes != count * PAYLOAD) {
        return evfab_fail("the events are not those that were built");
    }
    printf("%s: %" PRIu64 " events were consumed\n", backend, totals.events);
    return EVFAB_OK;
}

int main(int argc, char **argv) {
    evfab_status status;
    if (argc == 3 && strcmp(argv[1], "--name") == 0) {
        struct totals totals = {0};
        status = consume(argv[2], &totals);
        printf("%" PRIu64 " events, %" PRIu64 " of them whole, with %" PRIu64 " bytes\n", totals.events, totals.whole,
               totals.bytes);
    } else {
        status = with_own_builder(argc < 2 ? "sim" : argv[1]);
    }
    if (argc < 2 && status == EVFAB_OK && (status = with_own_builder("tcp")) == EVFAB_UNAVAILABLE) {
        printf("tcp is skipped: %s\n", evfab_error_message(evfab_last_error()));
        return 0;
    }
    if (status != EVFAB_OK) fprintf(stderr, "consumer: %s\n", evfab_error_message(evfab_last_error()));
    return status != EVFAB_OK;
}
