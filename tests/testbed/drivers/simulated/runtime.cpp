// The CUDA runtime's functions that torch calls. Preloaded, they take the place of libcudart's.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "device.h"

extern "C" {
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuDeviceGetCount(int *count);
int cuDeviceGetUuid(char *bytes, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
int cuDevicePrimaryCtxRetain(long *context, int ordinal);
int cuCtxSetCurrent(long context);
int cuCtxGetDevice(int *ordinal);
}

// Exports a function under NVIDIA's name, whatever their header declares. Parameters that are left out are ignored.
#define RUNTIME(name, ...)                                  \
    EXPORT cudaError_t own_##name(__VA_ARGS__) asm(#name); \
    cudaError_t own_##name(__VA_ARGS__)
#define DOES_NOTHING(name) \
    RUNTIME(name) { return cudaSuccess; }

using device::Graph;

namespace {

cudaError_t from_driver(int code) { return code ? device::fail(static_cast<cudaError_t>(code)) : cudaSuccess; }

template <typename Target, typename Value>
cudaError_t give(Target *target, Value value) {
    if (target) *target = (Target)value;
    return cudaSuccess;
}

// What Inductor's choices depend on, for the cards that SIMULATED_ARCHITECTURE can name besides the driver's H100.
constexpr struct {
    int architecture, multiprocessors, threads_of_each, shared_kib_of_a_block;
} OTHER_CARDS[] = {
    {75, 40, 1024, 64},    // T4
    {80, 108, 2048, 163},  // A100
    {89, 58, 1536, 99},    // L4
    {120, 170, 1536, 99},  // RTX 5090
};

int attribute(cudaDeviceAttr name) {
    static const int wanted = atoi(getenv("SIMULATED_ARCHITECTURE") ?: "0");
    for (auto card : OTHER_CARDS) {
        if (card.architecture != wanted) continue;
        if (name == cudaDevAttrComputeCapabilityMajor) return card.architecture / 10;
        if (name == cudaDevAttrComputeCapabilityMinor) return card.architecture % 10;
        if (name == cudaDevAttrMultiProcessorCount) return card.multiprocessors;
        if (name == cudaDevAttrMaxThreadsPerMultiProcessor) return card.threads_of_each;
        if (name == cudaDevAttrMaxSharedMemoryPerBlockOptin) return card.shared_kib_of_a_block << 10;
    }
    int value = 0;
    cuDeviceGetAttribute(&value, name, 0);
    return value;
}

cudaError_t allocate(void **start, size_t bytes, cudaMemoryType type) {
    if (cudaError_t error = device::forbid_in_capture()) return error;
    return give(start, device::allocate(bytes, type));
}

cudaError_t release(void *start) {
    if (cudaError_t error = device::wait_for_all()) return error;
    device::release(start);
    return cudaSuccess;
}

cudaError_t launch_kernel(dim3 grid, dim3 block, cudaStream_t stream) {
    bool fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && block.x * block.y * block.z <= 1024;
    return fits ? device::launch_kernel(stream) : device::fail(cudaErrorInvalidConfiguration);
}

// What `kernel<<<...>>>` passes from the caller to the kernel's stub.
thread_local cudaLaunchConfig_t pushed;

}  // namespace

// Devices. They are the driver's, so the first call joins the MPS daemon as NVIDIA's runtime does.

RUNTIME(cudaGetDeviceCount, int *count) { return from_driver(cuInit(0) ?: cuDeviceGetCount(count)); }
RUNTIME(cudaGetDevice, int *ordinal) { return from_driver(cuInit(0) ?: cuCtxGetDevice(ordinal)); }
RUNTIME(cudaSetDevice, int ordinal) {
    long context;
    return from_driver(cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, ordinal) ?: cuCtxSetCurrent(context));
}
RUNTIME(cudaDriverGetVersion, int *version) { return from_driver(cuDriverGetVersion(version)); }
RUNTIME(cudaRuntimeGetVersion, int *version) { return give(version, CUDART_VERSION); }
RUNTIME(cudaGetLastError) { return std::exchange(device::last_error(), cudaSuccess); }
RUNTIME(cudaPeekAtLastError) { return device::last_error(); }
RUNTIME(cudaDeviceGetAttribute, int *value, cudaDeviceAttr name) { return give(value, attribute(name)); }
RUNTIME(cudaGetDeviceProperties, cudaDeviceProp *gpu, int ordinal) {
    *gpu = {};
    strcpy(gpu->name, "Simulated GPU");
    gpu->totalGlobalMem = device::TOTAL_BYTES;
    gpu->major = attribute(cudaDevAttrComputeCapabilityMajor);
    gpu->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    gpu->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    gpu->warpSize = attribute(cudaDevAttrWarpSize);
    gpu->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    gpu->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    gpu->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    gpu->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    gpu->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    gpu->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    gpu->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    gpu->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    gpu->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    gpu->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    for (int axis = 0; axis < 3; axis++) {
        gpu->maxThreadsDim[axis] = attribute(static_cast<cudaDeviceAttr>(cudaDevAttrMaxBlockDimX + axis));
        gpu->maxGridSize[axis] = attribute(static_cast<cudaDeviceAttr>(cudaDevAttrMaxGridDimX + axis));
    }
    return from_driver(cuDeviceGetUuid(gpu->uuid.bytes, ordinal));
}
RUNTIME(cudaGetDriverEntryPointByVersion, const char *name, void **function, unsigned, long, int *missing) {
    *function = dlsym(RTLD_DEFAULT, name);
    return give(missing, !*function);
}

// Memory

RUNTIME(cudaMalloc, void **start, size_t bytes) { return allocate(start, bytes, cudaMemoryTypeDevice); }
RUNTIME(cudaHostAlloc, void **start, size_t bytes) { return allocate(start, bytes, cudaMemoryTypeHost); }
RUNTIME(cudaFree, void *start) { return release(start); }
RUNTIME(cudaFreeHost, void *start) { return release(start); }
RUNTIME(cudaMemGetInfo, size_t *free, size_t *total) {
    *total = device::TOTAL_BYTES;
    return give(free, *total - device::counts().device_bytes);
}
RUNTIME(cudaPointerGetAttributes, cudaPointerAttributes *found, void *address) {
    *found = {.type = device::type_of(address), .devicePointer = address, .hostPointer = address};
    return cudaSuccess;
}
RUNTIME(cudaMemcpyAsync, void *target, void *source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return device::copy(target, source, bytes, stream);
}
RUNTIME(cudaMemsetAsync, void *target, int value, size_t bytes, cudaStream_t stream) {
    return device::launch(stream, [=] { memset(target, value, bytes); });
}

// Streams and events

RUNTIME(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) { return give(least, 0) ?: give(greatest, -5); }
RUNTIME(cudaStreamGetPriority, cudaStream_t, int *priority) { return give(priority, 0); }
RUNTIME(cudaStreamCreateWithPriority, void **stream) { return give(stream, device::new_handle()); }
RUNTIME(cudaEventCreateWithFlags, void **event) { return give(event, device::new_handle()); }
RUNTIME(cudaEventRecord, cudaEvent_t event, cudaStream_t stream) { return device::record(event, stream); }
RUNTIME(cudaEventRecordWithFlags, cudaEvent_t event, cudaStream_t stream) { return device::record(event, stream); }
RUNTIME(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event) { return device::make_wait(stream, event); }
RUNTIME(cudaStreamSynchronize, cudaStream_t stream) { return device::wait_for(stream); }
RUNTIME(cudaStreamQuery, cudaStream_t stream) { return device::wait_for(stream); }
RUNTIME(cudaEventSynchronize, cudaEvent_t event) { return device::wait_for(event); }
RUNTIME(cudaEventQuery, cudaEvent_t event) { return device::wait_for(event); }
RUNTIME(cudaDeviceSynchronize) { return device::wait_for_all(); }
// Inductor times its kernels to choose among them. Here they all take as long.
RUNTIME(cudaEventElapsedTime, float *milliseconds) { return give(milliseconds, 5); }
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaEventDestroy)

// Kernels

RUNTIME(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = {grid, block, shared, stream};
    return cudaSuccess;
}
RUNTIME(__cudaPopCallConfiguration, dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared = pushed.dynamicSmemBytes;
    return give(stream, pushed.stream);
}
RUNTIME(__cudaGetKernel, void **kernel, void *function) { return give(kernel, function); }
RUNTIME(__cudaLaunchKernel, void *, dim3 grid, dim3 block, void **, size_t, cudaStream_t stream) {
    return launch_kernel(grid, block, stream);
}
RUNTIME(cudaLaunchKernel, void *, dim3 grid, dim3 block, void **, size_t, cudaStream_t stream) {
    return launch_kernel(grid, block, stream);
}
RUNTIME(cudaLaunchKernelExC, cudaLaunchConfig_t *call) {
    return launch_kernel(call->gridDim, call->blockDim, call->stream);
}
RUNTIME(cudaFuncGetAttributes, cudaFuncAttributes *kernel) {
    *kernel = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int *blocks) { return give(blocks, 4); }
DOES_NOTHING(cudaFuncSetAttribute)

// Graphs. One object is both a graph and its executable.

RUNTIME(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode *mode) {
    std::swap(*mode, device::thread_capture_mode());
    return cudaSuccess;
}
RUNTIME(cudaStreamBeginCapture, cudaStream_t stream, cudaStreamCaptureMode mode) {
    return device::begin_capture(stream, mode);
}
RUNTIME(cudaStreamEndCapture, cudaStream_t stream, Graph **graph) { return device::end_capture(stream, graph); }
RUNTIME(cudaStreamIsCapturing, cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return give(status, device::capture_status(stream, nullptr));
}
RUNTIME(cudaStreamGetCaptureInfo, cudaStream_t stream, cudaStreamCaptureStatus *status, long *id, Graph **graph,
        void *, void *, size_t *dependencies) {
    Graph *open = nullptr;
    *status = device::capture_status(stream, &open);
    return give(id, open ? open->id : 0) ?: give(graph, open) ?: give(dependencies, 0);
}
RUNTIME(cudaGraphGetNodes, Graph *graph, void *, size_t *count) { return give(count, graph->nodes); }
RUNTIME(cudaGraphInstantiateWithFlags, Graph **executable, Graph *graph) { return give(executable, graph); }
RUNTIME(cudaGraphLaunch, Graph *graph, cudaStream_t stream) { return device::replay(graph, stream); }
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
