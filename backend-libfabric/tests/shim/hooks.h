/* For a libfabric that stands in front of a real one. Build with -DTARGET='"library"'. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void *real;
/* Providers call their own tables too. Only calls from outside count. */
static _Thread_local int depth;

__attribute__((constructor)) static void load(void) { real = dlopen(TARGET, RTLD_NOW | RTLD_LOCAL); }

#define INSIDE(call) ({ depth++; __auto_type result_ = (call); depth--; result_; })
#define EXPORTED(name, version) ((__typeof__(&name)) dlvsym(real, #name, version))

uint32_t fi_version(void) { return EXPORTED(fi_version, "FABRIC_1.0")(); }

/* An object's copy of an ops table. Its copies form a list, which starts at that of `fid.ops`. */
struct copy { void *entries[32]; void *original, **slot; struct copy *next; };
#define ORIGINAL(table) ((__typeof__(table)) ((struct copy *) (table))->original)

static void *copy_table(struct fid *fid, void **slot) {
    struct copy *copy = calloc(1, sizeof *copy), *first = (struct copy *) fid->ops;
    memcpy(copy, *slot, *(size_t *) *slot);
    copy->original = *slot;
    copy->slot = slot;
    if (slot != (void **) &fid->ops) copy->next = first->next, first->next = copy;
    return *slot = copy;
}
#define HOOK(table, ...) do { __typeof__(table) t = copy_table(&made->fid, (void **) &(table)); __VA_ARGS__; } while (0)

/* Providers free some tables with their object, so each gets its own back before it closes. */
static void unhook(struct fid *fid) {
    for (struct copy *copy = (struct copy *) fid->ops, *next; copy; copy = next) {
        *copy->slot = copy->original;
        next = copy->next;
        free(copy);
    }
}
