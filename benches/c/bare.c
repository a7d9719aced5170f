/* The bare libfabric loops that `evfab bench` is measured against: the same messages, windows,
 * warm-up and pinning, and the same JSON. shm and tcp:rdm run on FI_EP_RDM, and others on FI_EP_MSG.
 * `batches` is a stream whose sender copies fragments into a few buffers, as a link does.
 * usage: bare pingpong|stream|batches PROVIDER SIZE SECONDS [LOCAL_IP]      build: cc -O2 bare.c -lfabric */
#include "connection.h"
#include "timing.h"
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BATCH = 64, INJECT_RUN = 31, WINDOW_BYTES = 2 << 20, PATIENCE_SECONDS = 30 };
enum { FRAGMENT = 200, BATCH_BUFFERS = 4 };

static struct connection link_;
static size_t size, window;
static int is_rdm, can_inject, batches;

static char *slot(size_t index) { return link_.memory + index * size; }

static void post_receives(size_t count) {
    for (size_t index = 0; index < count; index++) post_receive(&link_, slot(index), size);
}

/* Returns how many completions the send will have. */
static int throw_ball(char *caught) {
    (can_inject ? inject : post_send)(&link_, slot(2), size);
    if (caught) post_receive(&link_, caught, size);
    return !can_inject;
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

/* The clock is read just after each send, while the message travels. */
static void drive_pingpong(int64_t duration) {
    static struct histogram trips;
    post_receives(2);
    int sends = throw_ball(NULL);
    int64_t start = now(), last;
    do sends = throw_ball(catch_ball(sends));
    while ((last = now()) - start < duration / 10);
    for (start = last; last - start < duration;) {
        sends = throw_ball(catch_ball(sends));
        int64_t time = now();
        record(&trips, time - last);
        last = time;
    }
    print_round_trips(&trips, size, last - start);
}

/* Connectionless providers buffer injected messages without bound, so the receiver sends a credit
 * for each half window. */
static int needs_credits(void) { return is_rdm && can_inject; }

static void take_message(char *buffer) {
    static size_t taken;
    post_receive(&link_, buffer, size);
    if (needs_credits() && ++taken % (window / 2) == 0) inject(&link_, slot(window), 1);
}

static void inject_on_credit(void) {
    struct fi_cq_msg_entry entries[BATCH];
    post_receives(2);
    for (long credits = 2;;) {
        for (size_t n = 0; n < credits * (window / 2); n++) inject(&link_, slot(window), size);
        credits = next_completions(&link_, entries, BATCH);
        for (long n = 0; n < credits; n++) post_receive(&link_, entries[n].op_context, size);
    }
}

/* Receives for at least `duration`, and returns the messages. The clock is read once a window. */
static long receive_for(int64_t duration) {
    struct fi_cq_msg_entry entries[BATCH];
    long messages = 0;
    for (int64_t start = now(); !messages || now() - start < duration;)
        for (long enough = messages + window, count; messages < enough; messages += count) {
            count = next_completions(&link_, entries, BATCH);
            for (long n = 0; n < count; n++) take_message(entries[n].op_context);
        }
    return messages;
}

static void receive_stream(int64_t duration) {
    post_receives(window);
    receive_for(0);
    receive_for(duration / 10);
    int64_t start = now();
    long messages = receive_for(duration);
    double rate = messages * 1e9 / (now() - start);
    printf("{\"size\":%zu,\"messages\":%ld,\"msgs_per_s\":%.1f,\"gbit_per_s\":%.4f}\n", size, messages, rate, rate * size * 8e-9);
}

static void fill_batch(char *buffer) {
    static char fragment[FRAGMENT];
    static volatile uint32_t unknown_len = FRAGMENT;
    uint32_t len = unknown_len;
    for (size_t at = 0; at + sizeof len + len <= size; at += sizeof len + len) {
        memcpy(buffer + at, &len, sizeof len);
        memcpy(buffer + at + sizeof len, fragment, len);
    }
}

/* tcp queues injected messages without bound, so each run of them ends in a send that completes. */
static void send_run(char *buffer) {
    if (batches) fill_batch(buffer);
    for (int n = 0; can_inject && n < INJECT_RUN; n++) inject(&link_, buffer, size);
    post_send(&link_, buffer, size);
}

static void send_stream(void) {
    struct fi_cq_msg_entry entries[BATCH];
    if (needs_credits()) inject_on_credit();
    size_t buffers = can_inject ? 2 : batches && window > BATCH_BUFFERS ? BATCH_BUFFERS : window;
    for (size_t index = 0; index < buffers; index++) send_run(slot(index));
    for (;;)
        for (long n = 0, count = next_completions(&link_, entries, BATCH); n < count; n++) send_run(entries[n].op_context);
}

/* Both ends of a TCP connection on loopback, over which the two sides swap their addresses. */
static void open_side_channel(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t len = sizeof address;
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(bind(listener, (struct sockaddr *) &address, len));
    MUST(listen(listener, 1));
    MUST(getsockname(listener, (struct sockaddr *) &address, &len));
    MUST(connect(ends[0] = MUST(socket(AF_INET, SOCK_STREAM, 0)), (struct sockaddr *) &address, len));
    ends[1] = MUST(accept(listener, NULL, NULL));
    close(listener);
}

static void open_link(const char *provider, const char *host, int side_channel, int listens) {
    size_t memory_size = (window + 1) * size;
    char port[8] = "";
    if (is_rdm) {
        int is_shm = !strcmp(provider, "shm");
        meet(&link_, is_shm ? provider : "tcp", is_shm ? NULL : host, side_channel, memory_size);
    } else if (listens) {
        snprintf(port, sizeof port, "%d", listen_on(&link_, provider, host));
        MUST(send(side_channel, port, sizeof port, 0));
        accept_one(&link_, memory_size);
    } else {
        MUST(recv(side_channel, port, sizeof port, MSG_WAITALL));
        connect_to(&link_, provider, host, port, memory_size);
    }
    can_inject = size <= link_.info->tx_attr->inject_size;
}

/* SIGTERM lets shm remove its file. */
static void give_up(int signal) {
    static const char message[] = "the run did not end\n";
    (void) signal;
    (void) !write(STDERR_FILENO, message, sizeof message - 1);
    raise(SIGTERM);
}

int main(int argc, char **argv) {
    batches = argc > 1 && !strcmp(argv[1], "batches");
    int is_stream = batches || (argc > 1 && !strcmp(argv[1], "stream")), ends[2];
    if (argc < 5 || (!is_stream && strcmp(argv[1], "pingpong")) || atol(argv[3]) < 1 || !(atof(argv[4]) >= 1e-6))
        return fputs("usage: bare pingpong|stream|batches PROVIDER SIZE SECONDS [LOCAL_IP]\n", stderr), 2;
    const char *provider = argv[2], *host = argc > 5 ? argv[5] : "127.0.0.1";
    double seconds = atof(argv[4]);
    is_rdm = !strcmp(provider, "shm") || !strcmp(provider, "tcp:rdm");
    /* On libfabric 1.17, a stream of 128 KiB is a third faster without rxm's rendezvous. */
    setenv("FI_OFI_RXM_EAGER_LIMIT", "1073741824", 0);
    setenv("FI_OFI_RXM_MSG_RX_SIZE", "896", 0);
    size = atol(argv[3]);
    window = WINDOW_BYTES / size;
    window = window < 2 ? 2 : window > 64 ? 64 : window;

    open_side_channel(ends);
    pid_t peer = MUST(fork());
    if (!peer) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        pin(!is_stream);
        open_link(provider, host, ends[1], !is_stream);
        is_stream ? send_stream() : serve_pingpong();
    }
    signal(SIGALRM, give_up);
    alarm(1.1 * seconds + PATIENCE_SECONDS);
    pin(is_stream);
    open_link(provider, host, ends[0], is_stream);
    (is_stream ? receive_stream : drive_pingpong)(seconds * 1e9);
    fflush(stdout);
    kill(peer, SIGTERM);
    waitpid(peer, NULL, 0);
}
