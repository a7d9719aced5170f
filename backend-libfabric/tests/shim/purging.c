/* Makes soft-RoCE remove a destroyed queue pair's unread completions, as mlx5, mlx4, bnxt_re, irdma
 * and hns do. It stands between libfabric and rdma-core: load it with LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

/* Completions of other queue pairs, which had to be taken out of their queue too. */
static struct kept { struct ibv_cq *cq; struct ibv_wc wc; struct kept *next; } *kept;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int (*real_poll)(struct ibv_cq *, int, struct ibv_wc *);

static int on_poll(struct ibv_cq *cq, int count, struct ibv_wc *wc) {
    pthread_mutex_lock(&lock);
    struct kept **place = &kept;
    while (*place && (*place)->cq != cq) place = &(*place)->next;
    struct kept *oldest = count > 0 ? *place : NULL;
    if (oldest) *wc = oldest->wc, *place = oldest->next;
    int found = oldest ? 1 : real_poll(cq, count, wc);
    free(oldest);
    pthread_mutex_unlock(&lock);
    return found;
}

/* libfabric empties the queue before it returns from the close, so nothing stays kept for long. */
static void purge(struct ibv_cq *cq, uint32_t queue_pair) {
    pthread_mutex_lock(&lock);
    if (cq->context->ops.poll_cq != on_poll) real_poll = cq->context->ops.poll_cq;
    cq->context->ops.poll_cq = on_poll;
    struct kept **end = &kept;
    while (*end) end = &(*end)->next;
    for (struct ibv_wc wc; real_poll(cq, 1, &wc) > 0;) {
        if (wc.qp_num == queue_pair) continue;
        if (!(*end = malloc(sizeof **end))) abort();
        **end = (struct kept) { .cq = cq, .wc = wc };
        end = &(*end)->next;
    }
    pthread_mutex_unlock(&lock);
}

void rdma_destroy_ep(struct rdma_cm_id *id) {
    /* libfabric is loaded locally, which hides its dependencies from RTLD_NEXT. */
    void *rdmacm = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NOLOAD);
    struct ibv_qp gone = id->qp ? *id->qp : (struct ibv_qp) { 0 };
    ((__typeof__(&rdma_destroy_ep)) dlsym(rdmacm, "rdma_destroy_ep"))(id);
    if (gone.recv_cq) purge(gone.recv_cq, gone.qp_num);
    if (gone.send_cq != gone.recv_cq) purge(gone.send_cq, gone.qp_num);
}
