// The other ways in which torch starts kernels: through the driver (Triton), cuBLAS and cuDNN.
// Each is a launch that computes nothing. Parameters that are left out are ignored.
#include <cstring>

#include "device.h"

#define DOES_NOTHING(name) \
    EXPORT int name() { return 0; }
#define GIVES_ZERO(name, ...) \
    EXPORT int name(__VA_ARGS__) { return *result = 0; }
// A library's kernel goes to the stream that the thread has set last.
#define LAUNCHES(name) \
    EXPORT int name() { return device::launch_kernel(library_stream); }

using Any = void *;

static thread_local cudaStream_t library_stream;

static int give_handle(Any *handle) {
    *handle = device::new_handle();
    return 0;
}

// The driver

struct DriverLaunch {
    unsigned grid[3], block[3], shared_bytes;
    cudaStream_t stream;
};

EXPORT int cuModuleLoad(Any *module) { return give_handle(module); }
EXPORT int cuModuleLoadData(Any *module) { return give_handle(module); }
EXPORT int cuModuleGetFunction(Any *function) { return give_handle(function); }
EXPORT int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS = 0, REGISTERS = 4 };
    *value = attribute == MAX_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
    return 0;
}
EXPORT int cuLaunchKernel(Any, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          cudaStream_t stream) {
    return device::launch_kernel(stream);
}
EXPORT int cuLaunchKernelEx(DriverLaunch *call) { return device::launch_kernel(call->stream); }
// Triton refuses a tensor on the CPU by this answer.
EXPORT int cuPointerGetAttribute(Any *on_device, int, Any address) {
    *on_device = address;
    return device::type_of(address) == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : 0;
}
EXPORT int cuMemHostRegister_v2(Any start, size_t bytes) {
    if (device::type_of(start) != cudaMemoryTypeUnregistered) return cudaErrorHostMemoryAlreadyRegistered;
    device::adopt(start, bytes, cudaMemoryTypeHost);
    return 0;
}
EXPORT int cuMemHostUnregister(Any start) {
    device::disown(start);
    return 0;
}
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuPointerGetAttributes)

// cuBLAS

EXPORT int cublasCreate_v2(Any *handle) { return device::forbid_in_capture() ?: give_handle(handle); }
EXPORT int cublasSetStream_v2(Any, cudaStream_t stream) {
    library_stream = stream;
    return 0;
}
EXPORT int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any result, int *count) {
    constexpr size_t RESULT_BYTES = 96;
    memset(result, 0, RESULT_BYTES);
    *count = 1;
    return 0;
}
EXPORT int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t,
                          cudaStream_t stream) {
    return device::launch_kernel(stream);
}
GIVES_ZERO(cublasGetMathMode, Any, int *result)
GIVES_ZERO(cublasGetPointerMode_v2, Any, int *result)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemv_v2)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)

// cuDNN, for batch norm

EXPORT int cudnnCreate(Any *handle) { return cublasCreate_v2(handle); }
EXPORT int cudnnSetStream(Any handle, cudaStream_t stream) { return cublasSetStream_v2(handle, stream); }
GIVES_ZERO(cudnnGetBatchNormalizationBackwardExWorkspaceSize, Any, int, int, Any, Any, Any, Any, Any, Any, Any,
           size_t *result)
GIVES_ZERO(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, Any, int, int, Any, Any, Any, Any, Any,
           size_t *result)
GIVES_ZERO(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, Any, int, int, Any, Any, size_t *result)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
DOES_NOTHING(cudnnDestroy)
