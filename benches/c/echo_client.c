/* A plain libfabric program as the peer of `evfab echo`: one fi_send is one evfab message.
 * usage: echo_client PROVIDER HOST PORT      build: cc -O2 echo_client.c -lfabric */
#include "connection.h"

enum { LARGEST = 1 << 20 };

int main(int argc, char **argv) {
    static const size_t sizes[] = {1, 0, 64, 129, 5000, LARGEST};
    struct connection c;
    if (argc != 4) return fputs("usage: echo_client PROVIDER HOST PORT\n", stderr), 2;
    connect_to(&c, argv[1], argv[2], argv[3], 2 * LARGEST);
    char *question = c.memory, *answer = c.memory + LARGEST;
    for (size_t round = 0; round < sizeof sizes / sizeof *sizes; round++) {
        size_t size = sizes[round], answered = -1;
        for (size_t at = 0; at < size; at++) question[at] = (char) (at * 13 + round);
        post_receive(&c, answer, LARGEST);
        post_send(&c, question, size);
        for (int left = 2; left--;) {
            struct fi_cq_msg_entry entry;
            next_completions(&c, &entry, 1);
            if (entry.flags & FI_RECV) answered = entry.len;
        }
        if (answered != size || memcmp(question, answer, size)) return fprintf(stderr, "the answer to %zu bytes differs\n", size), 1;
        printf("%zu bytes came back\n", size);
    }
    fi_shutdown(c.ep, 0);
}
