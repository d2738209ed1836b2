/* A stand-in for NVML that shows the GPUs listed in SIMULATED_GPUS. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "gpus.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

static Gpus gpus;

int nvmlInitWithFlags(unsigned flags) {
    while (fault("nvml-hangs")) pause();
    gpus = split(getenv("SIMULATED_GPUS"));
    return OK;
}

int nvmlShutdown(void) { return OK; }

const char *nvmlErrorString(int code) { return "simulated NVML error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "simulated");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpus.count;
    return OK;
}

/* A handle is the index plus one, so that it is never null. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    *handle = index + 1;
    return index < (unsigned)gpus.count ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned size) {
    snprintf(text, size, "%s", gpus.uuid[handle - 1]);
    return OK;
}

int nvmlDeviceGetName(uintptr_t handle, char *text, unsigned size) {
    snprintf(text, size, "Simulated GPU%s", fault("unlike-gpus") && handle > 1 ? " XL" : "");
    return OK;
}

int nvmlDeviceGetMigMode(uintptr_t handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return fault("mig") ? OK : NOT_SUPPORTED;
}
