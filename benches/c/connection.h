/* A libfabric endpoint with one peer, as a plain C program would make it. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define MUST(call) must(call, #call)

struct connection {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_cq *cq;
    struct fid_pep *pep;
    struct fid_ep *ep;
    fi_addr_t peer;
    char *memory;
    void *desc;
};

static inline long must(long result, const char *call) {
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror((int) -result));
        exit(1);
    }
    return result;
}

static inline void open_fabric(struct connection *c, enum fi_ep_type type, const char *provider, const char *host, const char *port, uint64_t flags) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG;
    hints->ep_attr->type = type;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    if (type == FI_EP_RDM) hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup(provider);
    MUST(fi_getinfo(FI_VERSION(1, 15), host, port, flags, hints, &c->info));
    fi_freeinfo(hints);
    MUST(fi_fabric(c->info->fabric_attr, &c->fabric, NULL));
    if (type == FI_EP_MSG) MUST(fi_eq_open(c->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &c->eq, NULL));
    MUST(fi_domain(c->fabric, c->info, &c->domain, NULL));
}

static inline struct fi_info *await_event(struct connection *c, uint32_t expected) {
    union { struct fi_eq_cm_entry entry; char room[512]; } event;
    uint32_t kind;
    long result;
    while ((result = fi_eq_read(c->eq, &kind, &event, sizeof event, 0)) == -FI_EAGAIN) {}
    MUST(result);
    MUST(kind == expected ? 0 : -FI_ECONNABORTED);
    return event.entry.info;
}

/* Every page is written, since untouched ones are all one page of zeros. */
static inline char *allocate(size_t size, int on_huge_pages) {
    enum { HUGE_PAGE = 2 << 20 };
    void *memory = NULL;
    size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    MUST(-posix_memalign(&memory, HUGE_PAGE, size));
    if (on_huge_pages) madvise(memory, size, MADV_HUGEPAGE);
    return memset(memory, 1, size);
}

/* `directory` is the event queue or the address vector. The completion queue has no wait object,
 * which is the fastest for a loop that never sleeps. */
static inline void open_endpoint(struct connection *c, struct fi_info *info, struct fid *directory, size_t memory_size) {
    struct fi_cq_attr queue = {.size = 4096, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
    struct fid_mr *region;
    MUST(fi_cq_open(c->domain, &queue, &c->cq, NULL));
    MUST(fi_endpoint(c->domain, info, &c->ep, NULL));
    MUST(fi_ep_bind(c->ep, directory, 0));
    MUST(fi_ep_bind(c->ep, &c->cq->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(c->ep));
    c->memory = allocate(memory_size, !strcmp(info->fabric_attr->prov_name, "shm"));
    c->peer = FI_ADDR_UNSPEC;
    c->desc = NULL;
    if (!(info->domain_attr->mr_mode & FI_MR_LOCAL)) return;
    MUST(fi_mr_reg(c->domain, c->memory, memory_size, FI_SEND | FI_RECV, 0, 1, 0, &region, NULL));
    c->desc = fi_mr_desc(region);
}

/* Returns the port. */
static inline int listen_on(struct connection *c, const char *provider, const char *host) {
    struct sockaddr_storage name;
    size_t len = sizeof name;
    open_fabric(c, FI_EP_MSG, provider, host, "0", FI_SOURCE);
    MUST(fi_passive_ep(c->fabric, c->info, &c->pep, NULL));
    MUST(fi_pep_bind(c->pep, &c->eq->fid, 0));
    MUST(fi_listen(c->pep));
    MUST(fi_getname(&c->pep->fid, &name, &len));
    return ntohs(((struct sockaddr_in *) &name)->sin_port);
}

static inline void accept_one(struct connection *c, size_t memory_size) {
    open_endpoint(c, await_event(c, FI_CONNREQ), &c->eq->fid, memory_size);
    MUST(fi_accept(c->ep, NULL, 0));
    await_event(c, FI_CONNECTED);
}

static inline void connect_to(struct connection *c, const char *provider, const char *host, const char *port, size_t memory_size) {
    open_fabric(c, FI_EP_MSG, provider, host, port, 0);
    open_endpoint(c, c->info, &c->eq->fid, memory_size);
    MUST(fi_connect(c->ep, c->info->dest_addr, NULL, 0));
    await_event(c, FI_CONNECTED);
}

static char own_name[512];

/* shm removes its file on SIGTERM, but not on exit. The name is "fi_shm://" and the file's. */
static inline void remove_own_file(void) { shm_unlink(strrchr(own_name, '/')); }

/* Opens a connectionless endpoint, and swaps addresses with the peer at the other end of `socket`.
 * `host` is NULL on shm. */
static inline void meet(struct connection *c, const char *provider, const char *host, int socket, size_t memory_size) {
    struct fid_av *addresses;
    char name[sizeof own_name];
    size_t len = sizeof name;
    open_fabric(c, FI_EP_RDM, provider, host, host ? "0" : NULL, host ? FI_SOURCE : 0);
    MUST(fi_av_open(c->domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 2}, &addresses, NULL));
    open_endpoint(c, c->info, &addresses->fid, memory_size);
    MUST(fi_getname(&c->ep->fid, own_name, &len));
    if (!host) atexit(remove_own_file);
    MUST(send(socket, own_name, sizeof name, 0));
    MUST(recv(socket, name, sizeof name, MSG_WAITALL) == sizeof name ? 0 : -FI_ECONNRESET);
    MUST(fi_av_insert(addresses, name, 1, &c->peer, 0, NULL) == 1 ? 0 : -FI_EADDRNOTAVAIL);
}

/* Spins until the queue has entries, and returns how many it took. */
static inline long next_completions(struct connection *c, struct fi_cq_msg_entry *entries, size_t most) {
    long count;
    while ((count = fi_cq_read(c->cq, entries, most)) == -FI_EAGAIN) {}
    return MUST(count);
}

static inline void post_receive(struct connection *c, char *buffer, size_t size) {
    MUST(fi_recv(c->ep, buffer, size, c->desc, FI_ADDR_UNSPEC, buffer));
}

/* While the provider has no room, reading no completions lets it make progress. */
#define RETRY(c, call) \
    for (long result; (result = (call)) == -FI_EAGAIN || must(result, #call);) fi_cq_read((c)->cq, NULL, 0)

static inline void post_send(struct connection *c, char *buffer, size_t size) {
    RETRY(c, fi_send(c->ep, buffer, size, c->desc, c->peer, buffer));
}

static inline void inject(struct connection *c, char *buffer, size_t size) {
    RETRY(c, fi_inject(c->ep, buffer, size, c->peer));
}
