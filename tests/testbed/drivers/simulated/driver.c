/* The part of the stand-in libcuda that says which GPU a process has, and joins the stand-in MPS daemon. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "gpus.h"

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { NOT_SUPPORTED = 801, CONNECTION_FAILED = 805, SERVER_NOT_READY = 807, MPS_ENABLED = 133 };

/* An H100's, by their numbers in CUdevice_attribute. */
static const int ATTRIBUTES[256] = {
    [1] = 1024,                                     /* threads in a block */
    [2] = 1024,       [3] = 1024,    [4] = 64,      /* a block's size */
    [5] = 2147483647, [6] = 65535,   [7] = 65535,   /* a grid's size */
    [8] = 49152,      [97] = 232448, [81] = 233472, /* shared memory: a block's, its most, a multiprocessor's */
    [10] = 32,                                      /* threads in a warp */
    [12] = 65536,     [82] = 65536,                 /* registers: a block's, a multiprocessor's */
    [13] = 1980000,   [36] = 2619000,               /* kHz: the cores', the memory's */
    [16] = 132,       [39] = 2048,   [106] = 32,    /* multiprocessors, and the threads and blocks of each */
    [37] = 5120,      [38] = 50 << 20,              /* the memory bus's bits, the L2 cache's bytes */
    [75] = 9,                                       /* the compute capability */
};

void simulated_open_context(void);

static Gpus visible;
static int attached, current, latched = -1;

static Gpus keep_visible(Gpus all) {
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    if (!text || fault("ignores-visibility")) return all;
    Gpus wanted = split(text), kept = {0};
    for (int w = 0; w < wanted.count; w++) {
        char *entry = wanted.uuid[w], *end;
        long found = strtol(entry, &end, 10);
        if (*end || end == entry)
            for (found = 0; found < all.count; found++)
                if (*entry && !strncmp(all.uuid[found], entry, strlen(entry))) break;
        if (found < 0 || found >= all.count) break;
        strcpy(kept.uuid[kept.count++], all.uuid[found]);
    }
    return kept;
}

/* The connection stays open: the daemon lists a client for as long as it does. */
static int connect_to_daemon(void) {
    const char *directory = getenv("CUDA_MPS_PIPE_DIRECTORY");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control",
             directory ? directory : "/tmp/nvidia-mps");
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (!connect(fd, (struct sockaddr *)&address, sizeof address)) return fd;
    close(fd);
    return -1;
}

static int initialise(void) {
    Gpus all = split(getenv("SIMULATED_GPUS"));
    while (fault("cuda-hangs")) pause();
    int fd = fault("bypasses-mps") ? -1 : connect_to_daemon();
    if (fd >= 0) {
        char reply[MAX_GPUS * UUID_TEXT] = {0};
        send(fd, "client", 6, MSG_NOSIGNAL);
        if (recv(fd, reply, sizeof reply - 1, 0) <= 0) return CONNECTION_FAILED;
        if (!strcmp(reply, "not ready")) return SERVER_NOT_READY;
        all = split(reply);
        attached = 1;
    }
    visible = keep_visible(all);
    return visible.count ? OK : NO_DEVICE;
}

int cuInit(unsigned flags) {
    if (latched < 0) latched = initialise();
    return latched;
}

int cuDriverGetVersion(int *version) {
    *version = fault("cuda-12.2") ? 12020 : 13000;
    return OK;
}

int cuGetErrorString(int code, const char **text) {
    *text = "simulated CUDA error";
    return OK;
}

int cuDeviceGetCount(int *count) {
    *count = visible.count;
    return latched ? NOT_INITIALIZED : OK;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < visible.count ? OK : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(long *context, int device) {
    if (device >= visible.count) return INVALID_DEVICE;
    *context = device + 1;
    simulated_open_context();
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return OK;
}

int cuCtxGetCurrent(long *context) {
    *context = current + 1;
    return OK;
}

int cuCtxSetCurrent(long context) {
    current = context - 1;
    return OK;
}

int cuCtxGetDevice(int *device) {
    *device = current;
    return OK;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    const char *text = visible.uuid[device] + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", bytes + i);
    }
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == MPS_ENABLED ? attached : ATTRIBUTES[attribute & 255];
    return attribute == MPS_ENABLED && fault("cuda-12.2") ? INVALID_VALUE : OK;
}

/* NVIDIA's own libraries ask for its private functions, and go on without a GPU. */
int cuGetExportTable(void **table) {
    *table = NULL;
    return NOT_SUPPORTED;
}
