/* A libfabric that offers tcp's connectionless endpoints on loopback under the names efa and cxi. It
 * aborts on each use that, by those providers' source, would go wrong there. For one thread. */
#include "hooks.h"
#include <stdio.h>

#define REFUSE(provider, condition, why) do { \
    if (!strcmp(posing_as, provider) && (condition)) fprintf(stderr, provider " would " why "\n"), abort(); \
} while (0)

static struct { long has_vni, traffic_class; } *state;

__attribute__((constructor)) static void start(void) {
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, open(STATE, O_RDWR), 0);
}

/* The provider that was last asked for. */
static char posing_as[4];
static char *real_name;
static struct fid *with_event_queue;

#define UNDISGUISED(attr, call) ({ \
    char *name_ = (attr)->prov_name; \
    if (!depth) (attr)->prov_name = real_name; \
    int returned_ = INSIDE(call); \
    (attr)->prov_name = name_; \
    returned_; })

static int on_close(struct fid *fid) {
    unhook(fid);
    return INSIDE(fi_close(fid));
}

#define OPENS(call, out, ...) { \
    int result = (call); \
    if (result || depth) return result; \
    __auto_type made = *out; \
    HOOK(made->fid.ops, t->close = on_close); \
    __VA_ARGS__; \
    return 0; \
}

static int on_av_remove(struct fid_av *av, fi_addr_t *address, size_t count, uint64_t flags) {
    REFUSE("efa", !depth, "number this peer's messages anew, while the peer may not");
    return ORIGINAL(av->ops)->remove(av, address, count, flags);
}

static int on_bind(struct fid *ep, struct fid *other, uint64_t flags) {
    if (other->fclass == FI_CLASS_EQ) with_event_queue = ep;
    return INSIDE(ORIGINAL(ep->ops)->bind(ep, other, flags));
}

static int on_control(struct fid *ep, int command, void *argument) {
    REFUSE("efa", command == FI_ENABLE && with_event_queue != ep, "abort on an error that belongs to no operation");
    return INSIDE(ORIGINAL(ep->ops)->control(ep, command, argument));
}

static int on_av_open(struct fid_domain *d, struct fi_av_attr *attr, struct fid_av **out, void *c)
    OPENS(INSIDE(ORIGINAL(d->ops)->av_open(d, attr, out, c)), out, HOOK(made->ops, t->remove = on_av_remove))

static int on_cq_open(struct fid_domain *d, struct fi_cq_attr *attr, struct fid_cq **out, void *c) {
    REFUSE("cxi", !depth && attr->size, "overrun a completion queue that it did not size itself");
    return INSIDE(ORIGINAL(d->ops)->cq_open(d, attr, out, c));
}

static int on_endpoint(struct fid_domain *d, struct fi_info *info, struct fid_ep **out, void *c)
    OPENS(UNDISGUISED(info->fabric_attr, ORIGINAL(d->ops)->endpoint(d, info, out, c)), out,
          state->traffic_class = info->tx_attr->tclass, made->fid.ops->bind = on_bind, made->fid.ops->control = on_control)

static int on_domain(struct fid_fabric *f, struct fi_info *info, struct fid_domain **out, void *c)
    OPENS(!strcmp(posing_as, "cxi") && !state->has_vni ? -FI_ENOSYS
          : UNDISGUISED(info->fabric_attr, ORIGINAL(f->ops)->domain(f, info, out, c)), out,
          HOOK(made->ops, t->av_open = on_av_open, t->cq_open = on_cq_open, t->endpoint = on_endpoint))

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *c)
    OPENS(UNDISGUISED(attr, EXPORTED(fi_fabric, "FABRIC_1.1")(attr, out, c)), out, HOOK(made->ops, t->domain = on_domain))

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out) {
    const char *name = hints && hints->ep_attr->type == FI_EP_RDM ? hints->fabric_attr->prov_name : "";
    if (strcmp(name, "efa") && strcmp(name, "cxi")) return -FI_ENODATA;
    strcpy(posing_as, name);
    REFUSE("efa", version < FI_VERSION(1, 18) && version < fi_version(), "guess whether its device has RDMA");
    REFUSE("efa", hints->mode & FI_MSG_PREFIX, "ask for a prefix, and then get the lengths of messages wrong");
    REFUSE("efa", (hints->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) != FI_REMOTE_COMM, "hand peers on this host to shm");
    struct fi_info *tcp = fi_dupinfo(hints);
    free(tcp->fabric_attr->prov_name);
    tcp->fabric_attr->prov_name = strdup("tcp");
    int result = INSIDE(EXPORTED(fi_getinfo, "FABRIC_1.3")(version, "127.0.0.1", NULL, FI_SOURCE, tcp, out));
    fi_freeinfo(tcp);
    if (result) return result;
    fi_freeinfo((*out)->next);
    (*out)->next = NULL;
    free(real_name);
    real_name = (*out)->fabric_attr->prov_name;
    (*out)->fabric_attr->prov_name = strdup(name);
    return 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return EXPORTED(fi_dupinfo, "FABRIC_1.3")(info); }

void fi_freeinfo(struct fi_info *list) { EXPORTED(fi_freeinfo, "FABRIC_1.3")(list); }
