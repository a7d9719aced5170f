/* Makes soft-RoCE give up on a packet that is never acknowledged, as an adapter does. libfabric asks
 * for 7 retries, which soft-RoCE takes to mean no limit. Load it with LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    /* libfabric is loaded locally, which hides its dependencies from RTLD_NEXT. */
    void *rdmacm = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NOLOAD);
    parameters->retry_count = 6;
    return ((__typeof__(&rdma_connect)) dlsym(rdmacm, "rdma_connect"))(id, parameters);
}
