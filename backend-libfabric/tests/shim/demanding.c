/* A libfabric whose connectionless endpoints demand all that the manual lets them, and abort if they
 * do not get it: FI_CONTEXT2, FI_MSG_PREFIX, FI_MR_LOCAL, FI_MR_ENDPOINT and provider keys. They
 * also have no wait descriptor, complete out of order, and deliver packets of their own.
 * Only those for tagged messages need no prefix, which would rule the user's memory out.
 * With -DSTATE='"file"', the counts below are in that file. For one thread. */
#include "hooks.h"
#include <rdma/fi_tagged.h>
#include <stdio.h>

#define MODES (FI_CONTEXT2 | FI_MSG_PREFIX)
#define MR_MODES (FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_PROV_KEY | FI_MR_ALLOCATED)
#define PREFIX 40
#define INJECT 128
#define DEMAND(condition) do { if (!(condition)) fprintf(stderr, "demand not met: " #condition "\n"), abort(); } while (0)

static struct { long addresses, sends, own_packets, tagged; } private_state, *state = &private_state;

#ifdef STATE
__attribute__((constructor)) static void start(void) {
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, open(STATE, O_RDWR), 0);
}
#endif

/* What is kept for an endpoint. Each has a domain, a queue and a vector to itself. */
struct station {
    struct fid *domain, *cq, *av, *ep;
    int is_tagged, regions, addresses, receives, in_flight[1024];
    struct fi_context2 *own_packet;
    struct station *next;
};
static struct station *stations;
#define STATION(field, object) ({ \
    struct station *s_ = stations; \
    while (s_ && s_->field != &(object)->fid) s_ = s_->next; \
    DEMAND(s_); \
    s_; })

struct region { struct fid_mr mr; const char *start; size_t len; uint64_t access; struct station *bound; int enabled; };

static int region_close(struct fid *fid) {
    struct region *region = (struct region *) fid;
    if (region->bound) region->bound->regions--;
    free(region);
    return 0;
}

static int region_bind(struct fid *fid, struct fid *ep, uint64_t flags) {
    struct region *region = (struct region *) fid;
    DEMAND(!region->enabled && !flags);
    region->bound = STATION(ep, (struct fid_ep *) ep);
    region->bound->regions++;
    return 0;
}

static int region_control(struct fid *fid, int command, void *arg) {
    struct region *region = (struct region *) fid;
    DEMAND(command == FI_ENABLE && region->bound);
    region->enabled = 1;
    region->mr.mem_desc = region;
    region->mr.key = ~(uintptr_t) region;
    return 0;
}

static int on_mr_reg(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t o, uint64_t k, uint64_t f, struct fid_mr **out, void *c) {
    static struct fi_ops ops = { sizeof ops, region_close, region_bind, region_control };
    if (depth) return ORIGINAL(((struct fid_domain *) fid)->mr)->reg(fid, start, len, access, o, k, f, out, c);
    struct region *region = malloc(sizeof *region);
    *region = (struct region) { { { FI_CLASS_MR, c, &ops }, NULL, FI_KEY_NOTAVAIL }, start, len, access };
    *out = &region->mr;
    return 0;
}

static void check_memory(struct station *station, const char *buffer, size_t len, struct region *region, uint64_t access) {
    DEMAND(region && region->enabled && region->bound == station && (region->access & access));
    DEMAND(buffer >= region->start && buffer + len <= region->start + region->len);
}

static void take_context(struct fi_context2 *context, fi_addr_t to) {
    DEMAND(context && context->internal[7] != context);
    for (int word = 1; word < 8; word++) context->internal[word] = context;
    context->internal[0] = (void *) to;
}

/* The context and the prefix are the provider's until the completion. */
static void take_over(struct station *station, const char *buffer, size_t len, struct region *region, uint64_t access, struct fi_context2 *context, fi_addr_t to) {
    DEMAND(len >= PREFIX);
    check_memory(station, buffer, len, region, access);
    memset((char *) buffer, 0xa5, PREFIX);
    take_context(context, to);
}

static void hand_back(struct station *station, struct fi_context2 *context) {
    for (int word = 1; word < 8; word++) DEMAND(context->internal[word] == context);
    if ((fi_addr_t) context->internal[0] != FI_ADDR_UNSPEC) station->in_flight[(fi_addr_t) context->internal[0]]--;
    memset(context, 0, sizeof *context);
}

static ssize_t on_send(struct fid_ep *ep, const void *buffer, size_t len, void *desc, fi_addr_t to, void *context) {
    struct station *station = STATION(ep, ep);
    DEMAND(to < 1024);
    take_over(station, buffer, len, desc, FI_SEND, context, to);
    station->in_flight[to]++;
    ssize_t result = INSIDE(ORIGINAL(ep->msg)->send(ep, (char *) buffer + PREFIX, len - PREFIX, NULL, to, context));
    if (result) hand_back(station, context);
    state->sends += !result;
    return result;
}

static ssize_t on_inject(struct fid_ep *ep, const void *buffer, size_t len, fi_addr_t to) {
    DEMAND(len >= PREFIX && len <= PREFIX + INJECT);
    memset((char *) buffer, 0xa5, PREFIX);
    return INSIDE(ORIGINAL(ep->msg)->inject(ep, (char *) buffer + PREFIX, len - PREFIX, to));
}

static ssize_t on_recv(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from, void *context) {
    struct station *station = STATION(ep, ep);
    take_over(station, buffer, len, desc, FI_RECV, context, FI_ADDR_UNSPEC);
    if (++station->receives % 13 == 0 && !station->own_packet) return station->own_packet = context, 0;
    ssize_t result = INSIDE(ORIGINAL(ep->msg)->recv(ep, (char *) buffer + PREFIX, len - PREFIX, NULL, from, context));
    if (result) hand_back(station, context);
    return result;
}

static ssize_t post_tagged(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags, uint64_t access) {
    struct station *station = STATION(ep, ep);
    struct fi_msg_tagged plain = *message;
    plain.desc = NULL;
    DEMAND(message->tag >> 48 == 0);
    for (size_t part = 0; part < message->iov_count; part++)
        check_memory(station, message->msg_iov[part].iov_base, message->msg_iov[part].iov_len, message->desc[part], access);
    take_context(message->context, FI_ADDR_UNSPEC);
    ssize_t result = INSIDE((access == FI_SEND ? ORIGINAL(ep->tagged)->sendmsg : ORIGINAL(ep->tagged)->recvmsg)(ep, &plain, flags));
    if (result) hand_back(station, message->context);
    state->tagged += !result;
    return result;
}

static ssize_t on_tsendmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) { return post_tagged(ep, message, flags, FI_SEND); }
static ssize_t on_trecvmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) { return post_tagged(ep, message, flags, FI_RECV); }

static ssize_t on_cq_read(struct fid_cq *cq, void *space, size_t room) {
    if (depth) return ORIGINAL(cq->ops)->read(cq, space, room);
    struct station *station = STATION(cq, cq);
    struct fi_cq_data_entry *entries = space, found[room];
    if (station->own_packet) {
        entries[0] = (struct fi_cq_data_entry) { station->own_packet, FI_MSG | FI_RECV, PREFIX };
        hand_back(station, station->own_packet);
        station->own_packet = NULL;
        state->own_packets++;
        return 1;
    }
    ssize_t count = INSIDE(ORIGINAL(cq->ops)->read(cq, found, room));
    for (ssize_t index = 0; index < count; index++) {
        entries[index] = found[count - 1 - index];
        entries[index].len += station->is_tagged ? 0 : PREFIX;
        hand_back(station, entries[index].op_context);
    }
    return count;
}

static ssize_t on_cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    ssize_t count = INSIDE(ORIGINAL(cq->ops)->readerr(cq, entry, flags));
    if (count > 0 && entry->op_context) hand_back(STATION(cq, cq), entry->op_context);
    return count;
}

static int on_av_insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *out, uint64_t flags, void *c) {
    int inserted = INSIDE(ORIGINAL(av->ops)->insert(av, names, count, out, flags, c));
    if (inserted > 0 && !depth && !STATION(av, av)->is_tagged) STATION(av, av)->addresses += inserted, state->addresses += inserted;
    return inserted;
}

static int on_av_remove(struct fid_av *av, fi_addr_t *address, size_t count, uint64_t flags) {
    struct station *station = STATION(av, av);
    DEMAND(count == 1 && station->in_flight[*address] == 0);
    station->addresses--, state->addresses--;
    return INSIDE(ORIGINAL(av->ops)->remove(av, address, count, flags));
}

static int on_close(struct fid *fid) {
    for (struct station **place = &stations, *station; (station = *place); place = &station->next) {
        if (station->ep == fid) DEMAND(station->regions == 0);
        if (station->domain != fid) continue;
        state->addresses -= station->addresses;
        *place = station->next;
        free(station);
        break;
    }
    unhook(fid);
    return INSIDE(fi_close(fid));
}

/* Opens an object and hooks its tables. */
#define OPENS(call, out, ...) { \
    int result = INSIDE(call); \
    if (result || depth) return result; \
    __auto_type made = *out; \
    HOOK(made->fid.ops, t->close = on_close); \
    __VA_ARGS__; \
    return 0; \
}

/* The real provider gets an offer without the demands. */
#define PLAINLY(info, call) ({ \
    struct fi_info before_ = *info; \
    struct fi_ep_attr ep_ = *info->ep_attr; \
    struct fi_domain_attr domain_ = *info->domain_attr; \
    if (!depth) info->mode &= ~MODES, info->ep_attr->msg_prefix_size = 0, info->domain_attr->mr_mode &= ~MR_MODES; \
    depth++; \
    int opened_ = (call); \
    depth--; \
    *info = before_, *info->ep_attr = ep_, *info->domain_attr = domain_; \
    opened_; })

static int on_cq_open(struct fid_domain *d, struct fi_cq_attr *attr, struct fid_cq **out, void *c)
    OPENS(attr->wait_obj == FI_WAIT_NONE ? ORIGINAL(d->ops)->cq_open(d, attr, out, c) : -FI_ENOSYS, out,
          STATION(domain, d)->cq = &made->fid; HOOK(made->ops, t->read = on_cq_read, t->readerr = on_cq_readerr))
static int on_av_open(struct fid_domain *d, struct fi_av_attr *attr, struct fid_av **out, void *c)
    OPENS(ORIGINAL(d->ops)->av_open(d, attr, out, c), out,
          STATION(domain, d)->av = &made->fid; HOOK(made->ops, t->insert = on_av_insert, t->remove = on_av_remove))

static int on_endpoint(struct fid_domain *d, struct fi_info *info, struct fid_ep **out, void *c) {
    int opened = PLAINLY(info, ORIGINAL(d->ops)->endpoint(d, info, out, c));
    OPENS(opened, out, STATION(domain, d)->ep = &made->fid;
          if (STATION(domain, d)->is_tagged) HOOK(made->tagged, t->sendmsg = on_tsendmsg, t->recvmsg = on_trecvmsg);
          else HOOK(made->msg, t->send = on_send, t->recv = on_recv, t->inject = on_inject))
}

static int on_domain(struct fid_fabric *f, struct fi_info *info, struct fid_domain **out, void *c) {
    int opened = PLAINLY(info, ORIGINAL(f->ops)->domain(f, info, out, c));
    OPENS(opened, out,
          struct station *station = calloc(1, sizeof *station);
          station->is_tagged = !(info->mode & FI_MSG_PREFIX);
          station->domain = &made->fid, station->next = stations, stations = station;
          HOOK(made->ops, t->cq_open = on_cq_open, t->av_open = on_av_open, t->endpoint = on_endpoint);
          HOOK(made->mr, t->reg = on_mr_reg))
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *c)
    OPENS(EXPORTED(fi_fabric, "FABRIC_1.1")(attr, out, c), out, HOOK(made->ops, t->domain = on_domain))

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out) {
    uint64_t modes = hints && hints->caps & FI_TAGGED ? FI_CONTEXT2 : MODES;
    if (hints && (hints->ep_attr->type != FI_EP_RDM || ~hints->mode & modes || ~hints->domain_attr->mr_mode & MR_MODES))
        return -FI_ENODATA;
    int result = INSIDE(EXPORTED(fi_getinfo, "FABRIC_1.3")(version, node, service, flags, hints, out));
    for (struct fi_info *info = result ? NULL : *out; info; info = info->next) {
        info->mode |= modes;
        info->domain_attr->mr_mode |= MR_MODES;
        info->ep_attr->msg_prefix_size = modes & FI_MSG_PREFIX ? PREFIX : 0;
        if (info->tx_attr->inject_size > INJECT) info->tx_attr->inject_size = INJECT;
    }
    return result;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return EXPORTED(fi_dupinfo, "FABRIC_1.3")(info); }

void fi_freeinfo(struct fi_info *list) { EXPORTED(fi_freeinfo, "FABRIC_1.3")(list); }
