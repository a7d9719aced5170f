/* A libfabric that passes every call on to a real one, fails the Nth, and counts what is open.
 * It can also demand FI_CONTEXT2, and then uses the whole context as a provider may.
 * Build with -DTARGET='"library"' -DSTATE='"file"'. The test maps the same file. */
#include "hooks.h"

static struct {
    atomic_long calls, fail_at, objects, infos, demand_context;
    char failed[24];
} *state;

/* Polls come in any number, so only the first of each queue after another call counts. */
static int fresh_queues;

__attribute__((constructor)) static void start(void) {
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, open(STATE, O_RDWR), 0);
}

/* Polls are numbered apart, from -1 down, so that their timing shifts no other call's number. */
static int fails(const char *name, int step) {
    if (depth || step * state->fail_at < 0 || (state->calls += step) != state->fail_at) return 0;
    strncpy(state->failed, name, sizeof state->failed - 1);
    return 1;
}

static int poll_fails(const char *name, int queue) {
    if (depth || !(fresh_queues & queue)) return 0;
    fresh_queues &= ~queue;
    return fails(name, -1);
}

#define MAY_FAIL(name, error) do { if (!depth) fresh_queues = 3; if (fails(name, 1)) return error; } while (0)

static int on_close(struct fid *fid) {
    MAY_FAIL("fi_close", -FI_EBUSY);
    unhook(fid);
    int result = INSIDE(fi_close(fid));
    state->objects -= !result;
    return result;
}

#define PLAIN(type, name, table, entry, parameters, arguments, before) \
    static type on_##name parameters { MAY_FAIL(#name, -FI_EIO); before; return INSIDE(ORIGINAL(table)->entry arguments); }
#define USE(context) if (state->demand_context) memset(context, 0xa5, sizeof(struct fi_context2))
#define cm_of(fid) (fid->fclass == FI_CLASS_PEP ? ((struct fid_pep *) fid)->cm : ((struct fid_ep *) fid)->cm)

PLAIN(int, fi_bind, fid->ops, bind, (struct fid *fid, struct fid *other, uint64_t flags), (fid, other, flags), )
PLAIN(int, fi_control, fid->ops, control, (struct fid *fid, int command, void *arg), (fid, command, arg), )
PLAIN(int, fi_trywait, f->ops, trywait, (struct fid_fabric *f, struct fid **fids, int count), (f, fids, count), )
PLAIN(int, fi_listen, pep->cm, listen, (struct fid_pep *pep), (pep), )
PLAIN(int, fi_getname, cm_of(fid), getname, (fid_t fid, void *name, size_t *len), (fid, name, len), )
PLAIN(int, fi_setname, ((struct fid_ep *) fid)->cm, setname, (fid_t fid, void *name, size_t len), (fid, name, len), )
PLAIN(int, fi_av_insert, av->ops, insert, (struct fid_av *av, const void *n, size_t c, fi_addr_t *a, uint64_t f, void *x), (av, n, c, a, f, x), )
PLAIN(int, fi_getopt, ((struct fid_pep *) fid)->ops, getopt, (fid_t fid, int l, int n, void *v, size_t *s), (fid, l, n, v, s), )
PLAIN(int, fi_connect, ep->cm, connect, (struct fid_ep *ep, const void *to, const void *data, size_t len), (ep, to, data, len), )
PLAIN(int, fi_accept, ep->cm, accept, (struct fid_ep *ep, const void *data, size_t len), (ep, data, len), )
PLAIN(int, fi_shutdown, ep->cm, shutdown, (struct fid_ep *ep, uint64_t flags), (ep, flags), )
PLAIN(ssize_t, fi_inject, ep->msg, inject, (struct fid_ep *ep, const void *b, size_t n, fi_addr_t a), (ep, b, n, a), )
PLAIN(ssize_t, fi_send, ep->msg, send, (struct fid_ep *ep, const void *b, size_t n, void *d, fi_addr_t a, void *c), (ep, b, n, d, a, c), USE(c))
PLAIN(ssize_t, fi_writemsg, ep->rma, writemsg, (struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t f), (ep, m, f), USE(m->context))
PLAIN(ssize_t, fi_readmsg, ep->rma, readmsg, (struct fid_ep *ep, const struct fi_msg_rma *m, uint64_t f), (ep, m, f), USE(m->context))

/* Only the receive that discards during a close is this large. */
static ssize_t on_fi_recv(struct fid_ep *ep, void *b, size_t n, void *d, fi_addr_t a, void *c) {
    MAY_FAIL(n >= 1 << 30 ? "discard" : "fi_recv", -FI_EIO);
    USE(c);
    return INSIDE(ORIGINAL(ep->msg)->recv(ep, b, n, d, a, c));
}

/* A rejection frees its request even when it fails. */
static int on_fi_reject(struct fid_pep *pep, fid_t handle, const void *data, size_t len) {
    int result = INSIDE(ORIGINAL(pep->cm)->reject(pep, handle, data, len));
    MAY_FAIL("fi_reject", -FI_EIO);
    return result;
}

static ssize_t on_cq_read(struct fid_cq *cq, void *entries, size_t count) {
    return poll_fails("fi_cq_read", 1) ? -FI_EIO : INSIDE(ORIGINAL(cq->ops)->read(cq, entries, count));
}

static ssize_t on_eq_read(struct fid_eq *eq, uint32_t *event, void *entry, size_t len, uint64_t flags) {
    if (poll_fails("fi_eq_read", 2)) return -FI_EIO;
    ssize_t result = INSIDE(ORIGINAL(eq->ops)->read(eq, event, entry, len, flags));
    state->infos += !depth && result > 0 && *event == FI_CONNREQ;
    return result;
}

static ssize_t on_eq_readerr(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    return INSIDE(ORIGINAL(eq->ops)->readerr(eq, entry, flags));
}

/* Opens an object, counts it, and hooks its tables. */
#define OPENS(name, call, out, ...) { \
    MAY_FAIL(name, -FI_EIO); \
    int result = INSIDE(call); \
    if (result || depth) return result; \
    state->objects++; \
    __auto_type made = *out; \
    HOOK(made->fid.ops, t->close = on_close, t->bind = on_fi_bind, t->control = on_fi_control); \
    __VA_ARGS__; \
    return 0; \
}

static int on_mr_reg(struct fid *fid, const void *b, size_t n, uint64_t a, uint64_t o, uint64_t k, uint64_t f, struct fid_mr **out, void *c)
    OPENS("fi_mr_reg", ORIGINAL(((struct fid_domain *) fid)->mr)->reg(fid, b, n, a, o, k, f, out, c), out)
static int on_cq_open(struct fid_domain *d, struct fi_cq_attr *attr, struct fid_cq **out, void *c)
    OPENS("fi_cq_open", ORIGINAL(d->ops)->cq_open(d, attr, out, c), out, HOOK(made->ops, t->read = on_cq_read))
static int on_av_open(struct fid_domain *d, struct fi_av_attr *attr, struct fid_av **out, void *c)
    OPENS("fi_av_open", ORIGINAL(d->ops)->av_open(d, attr, out, c), out, HOOK(made->ops, t->insert = on_fi_av_insert))
static int on_eq_open(struct fid_fabric *f, struct fi_eq_attr *attr, struct fid_eq **out, void *c)
    OPENS("fi_eq_open", ORIGINAL(f->ops)->eq_open(f, attr, out, c), out, HOOK(made->ops, t->read = on_eq_read, t->readerr = on_eq_readerr))
static int on_endpoint(struct fid_domain *d, struct fi_info *info, struct fid_ep **out, void *c)
    OPENS("fi_endpoint", ORIGINAL(d->ops)->endpoint(d, info, out, c), out,
          HOOK(made->cm, t->connect = on_fi_connect, t->accept = on_fi_accept, t->shutdown = on_fi_shutdown,
               t->getname = on_fi_getname, t->setname = on_fi_setname);
          HOOK(made->msg, t->send = on_fi_send, t->recv = on_fi_recv, t->inject = on_fi_inject);
          if (made->rma) HOOK(made->rma, t->writemsg = on_fi_writemsg, t->readmsg = on_fi_readmsg))
static int on_passive_ep(struct fid_fabric *f, struct fi_info *info, struct fid_pep **out, void *c)
    OPENS("fi_passive_ep", ORIGINAL(f->ops)->passive_ep(f, info, out, c), out,
          HOOK(made->cm, t->listen = on_fi_listen, t->reject = on_fi_reject, t->getname = on_fi_getname);
          HOOK(made->ops, t->getopt = on_fi_getopt))
static int on_domain(struct fid_fabric *f, struct fi_info *info, struct fid_domain **out, void *c)
    OPENS("fi_domain", ORIGINAL(f->ops)->domain(f, info, out, c), out,
          HOOK(made->ops, t->cq_open = on_cq_open, t->av_open = on_av_open, t->endpoint = on_endpoint);
          HOOK(made->mr, t->reg = on_mr_reg))
int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *c)
    OPENS("fi_fabric", EXPORTED(fi_fabric, "FABRIC_1.1")(attr, out, c), out,
          HOOK(made->ops, t->domain = on_domain, t->passive_ep = on_passive_ep, t->eq_open = on_eq_open, t->trywait = on_fi_trywait))

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out) {
    MAY_FAIL("fi_getinfo", -FI_EIO);
    int result = INSIDE(EXPORTED(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, hints, out));
    for (struct fi_info *info = result ? NULL : *out; info; info = info->next) {
        state->infos++;
        if (state->demand_context) info->mode |= FI_CONTEXT2;
    }
    return result;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    MAY_FAIL("fi_dupinfo", NULL);
    state->infos++;
    return EXPORTED(fi_dupinfo, "FABRIC_1.3")(info);
}

void fi_freeinfo(struct fi_info *list) {
    for (struct fi_info *info = list; info; info = info->next) state->infos--;
    EXPORTED(fi_freeinfo, "FABRIC_1.3")(list);
}
