/* A stand-in for NVML that shows the GPUs listed in SIMULATED_GPUS, with SIMULATED_MEMORY_MIB each. */
#include <dirent.h>
#include <fcntl.h>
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

typedef struct {
    unsigned long long total, free, used;
} Memory;

/* The second is the place of device_bytes among the Counts of device.h. */
enum { CONTEXT_BYTES = 300 << 20, DEVICE_BYTES_FIELD = 6 };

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

/* Each process takes a context and what it has allocated. Only NVML knows this limit: no allocation fails. */
int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory *memory) {
    Process processes[256];
    unsigned count = 256;
    if (nvmlDeviceGetComputeRunningProcesses_v3(handle, &count, processes)) return NOT_SUPPORTED;
    const char *mebibytes = getenv("SIMULATED_MEMORY_MIB");
    *memory = (Memory){.total = (mebibytes ? atoll(mebibytes) : 80 << 10) << 20};
    for (unsigned i = 0; i < count; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%u", getenv("SIMULATED_STATE"), processes[i].pid);
        long bytes = 0;
        int file = open(path, O_RDONLY);
        if (pread(file, &bytes, sizeof bytes, DEVICE_BYTES_FIELD * sizeof bytes) > 0) memory->used += CONTEXT_BYTES + bytes;
        close(file);
    }
    memory->free = memory->total > memory->used ? memory->total - memory->used : 0;
    return OK;
}
