/* A stand-in for NVML that shows the GPUs listed in SIMULATED_GPUS. */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "gpus.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

typedef struct {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
} Process;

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
    if (index == 0 && fault("first-gpu-lost")) return GPU_IS_LOST;
    return index < (unsigned)gpus.count ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    for (*handle = 1; *handle <= (unsigned)gpus.count; ++*handle)
        if (!strcmp(gpus.uuid[*handle - 1], uuid)) return OK;
    return INVALID_ARGUMENT;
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

int nvmlDeviceGetCudaComputeCapability(uintptr_t handle, int *major, int *minor) {
    *major = fault("old-gpu") ? 7 : 9;
    *minor = 0;
    return OK;
}

/* A process that opens a context leaves a file of its PID's name in SIMULATED_STATE. */
int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *processes) {
    DIR *folder = getenv("SIMULATED_STATE") ? opendir(getenv("SIMULATED_STATE")) : NULL;
    if (!folder) return NOT_SUPPORTED;
    unsigned room = *count;
    *count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        if (pid <= 0 || kill(pid, 0)) continue;
        if (*count < room) processes[*count] = (Process){.pid = pid};
        ++*count;
    }
    closedir(folder);
    return *count > room ? INSUFFICIENT_SIZE : OK;
}
