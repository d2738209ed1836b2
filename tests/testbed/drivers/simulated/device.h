// The simulated GPU itself: its memory, its streams, and the rules of a graph capture.
// runtime.cpp and libraries.cpp put NVIDIA's function names in front of it.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace device {

constexpr size_t TOTAL_BYTES = 80ul << 30;

// What this process has asked of the GPU. ../counts.py reads these fields, in this order.
struct Counts {
    long launches;  // kernels, copies and whole graphs
    long graph_launches;
    long graph_nodes;  // what those graphs held
    long waits;
    long uploaded_bytes;
    long downloaded_bytes;
    long device_bytes;
};
Counts &counts();

// Whether work has results. With SIMULATED_KERNELS=null it is only checked and counted.
bool has_values();

// Remembers the code for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t code);
cudaError_t &last_error();

// A stream, event or module that is only ever compared.
void *new_handle();

// Memory of every kind lies in the host's.
void *allocate(size_t bytes, cudaMemoryType type);
void release(void *start);
// For memory that someone else has allocated.
void adopt(void *start, size_t bytes, cudaMemoryType type);
void disown(void *start);
cudaMemoryType type_of(const void *address);

// Work runs as late as CUDA's rules allow: only when the host, or other work, waits for it.
// So a missing wait gives wrong values every time, where a real GPU would give them now and then.
using Work = std::function<void()>;
cudaError_t launch(cudaStream_t stream, Work work = nullptr);
// A kernel computes nothing. With values, one whose result Python does not supply is an error.
cudaError_t launch_kernel(cudaStream_t stream);
cudaError_t copy(void *target, const void *source, size_t bytes, cudaStream_t stream);
cudaError_t record(cudaEvent_t event, cudaStream_t stream);
cudaError_t make_wait(cudaStream_t stream, cudaEvent_t event);
cudaError_t wait_for(cudaStream_t stream);
cudaError_t wait_for(cudaEvent_t event);
cudaError_t wait_for_all();

struct Graph {
    long id;
    long nodes;
    std::vector<Work> work;
};
cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(cudaStream_t stream, Graph **graph);
cudaStreamCaptureStatus capture_status(cudaStream_t stream, Graph **graph);
cudaError_t replay(Graph *graph, cudaStream_t stream);
// For a call that CUDA forbids while a capture is open. It spoils that capture.
cudaError_t forbid_in_capture();
// This thread's answer to that rule: `relaxed` exempts it.
cudaStreamCaptureMode &thread_capture_mode();

}  // namespace device
