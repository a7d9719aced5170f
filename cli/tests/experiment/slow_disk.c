/* Preloaded, it makes each write to the files of builder 4 wait for DELAY_MS first. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int fd, const struct iovec *parts, int count) {
    char link[32], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "builder004"))
        usleep(1000 * atoi(getenv("DELAY_MS")));
    return syscall(SYS_writev, fd, parts, count);
}
