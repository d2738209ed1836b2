/* A stand-in for libcuda: it attaches to the stand-in control daemon, and runs no kernel. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "gpus.h"

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { CONNECTION_FAILED = 805, MPS_ENABLED = 133 };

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
    *context = device + 1;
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
    *value = attached;
    return attribute == MPS_ENABLED && !fault("cuda-12.2") ? OK : INVALID_VALUE;
}
