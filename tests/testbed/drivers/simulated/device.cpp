#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>

namespace device {
namespace {

// Up to this size, a download into pinned memory is taken to be a result that the host will read.
constexpr size_t SMALL_BYTES = 65536;

struct Block {
    size_t bytes;
    cudaMemoryType type;
};
struct Queue {
    std::deque<Work> pending;
    long done = 0;
    long end() const { return done + pending.size(); }
};
struct Position {
    cudaStream_t stream;
    long place;
};
struct Capture {
    Graph *graph;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    bool spoiled;
};
struct State {
    // Never held while work runs: that may need Python's lock, which another caller may have.
    std::recursive_mutex lock;
    std::recursive_mutex running;
    std::map<const char *, Block> blocks;
    std::map<cudaStream_t, Queue> queues;
    std::map<cudaEvent_t, Position> events;
    std::map<cudaStream_t, Capture> captures;
};
// Never destroyed, because torch still calls in while the process ends.
State &state = *new State;
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state.lock)

// Set while torch runs an operation whose result Python supplies. See python/simulated_gpu/values.py.
thread_local bool muted;
// Set while Inductor reads back a constant that it has uploaded. See python/simulated_gpu/constants.py.
thread_local bool reads_memory;

Counts *open_counts() {
    const char *folder = getenv("SIMULATED_STATE");
    if (!folder) return new Counts{};
    std::string path = std::string(folder) + "/" + std::to_string(getpid());
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (file < 0 || ftruncate(file, sizeof(Counts))) abort();
    return static_cast<Counts *>(mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

cudaError_t spoil(Capture &capture, cudaError_t code = cudaErrorStreamCaptureUnsupported) {
    capture.spoiled = true;
    return fail(code);
}

Capture *capture_of(cudaStream_t stream) {
    auto found = state.captures.find(stream);
    return found == state.captures.end() ? nullptr : &found->second;
}

void enqueue(cudaStream_t stream, Work work) {
    if (!work || !has_values()) return;
    LOCKED;
    if (Capture *capture = capture_of(stream))
        capture->graph->work.push_back(work);
    else
        state.queues[stream].pending.push_back(work);
}

Position end_of(cudaStream_t stream) {
    LOCKED;
    return {stream, state.queues[stream].end()};
}

void run_up_to(Position position) {
    std::lock_guard<std::recursive_mutex> alone(state.running);
    for (Work work;; work()) {
        LOCKED;
        Queue &queue = state.queues[position.stream];
        if (queue.done >= position.place) return;
        work = queue.pending.front();
        queue.pending.pop_front();
        queue.done++;
    }
}

Position position_of(cudaEvent_t event) {
    LOCKED;
    return state.events[event];
}

cudaError_t wait_up_to(Position position) {
    if (cudaError_t error = forbid_in_capture()) return error;
    counts().waits++;
    run_up_to(position);
    return cudaSuccess;
}

}  // namespace

Counts &counts() {
    static Counts *shared = open_counts();
    return *shared;
}

bool has_values() {
    static const char *kernels = getenv("SIMULATED_KERNELS");
    return !kernels || strcmp(kernels, "null");
}

cudaError_t &last_error() {
    thread_local cudaError_t code = cudaSuccess;
    return code;
}

cudaError_t fail(cudaError_t code) { return last_error() = code; }

void *new_handle() {
    static std::atomic<long> next{0x1000};
    return reinterpret_cast<void *>(next += 16);
}

// Memory

void *allocate(size_t bytes, cudaMemoryType type) {
    // Pinned pages are there from the start, as a real driver's are.
    int pages = type == cudaMemoryTypeHost ? MAP_POPULATE : MAP_NORESERVE;
    void *start = mmap(nullptr, ++bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | pages, -1, 0);
    LOCKED;
    state.blocks[static_cast<char *>(start)] = {bytes, type};
    if (type == cudaMemoryTypeDevice) counts().device_bytes += bytes;
    return start;
}

void release(void *start) {
    LOCKED;
    if (auto freed = state.blocks.extract(static_cast<char *>(start))) {
        if (freed.mapped().type == cudaMemoryTypeDevice) counts().device_bytes -= freed.mapped().bytes;
        munmap(start, freed.mapped().bytes);
    }
}

void adopt(void *start, size_t bytes, cudaMemoryType type) {
    // Pinning brings each page in.
    auto *memory = static_cast<volatile char *>(start);
    for (size_t offset = 0; offset < bytes; offset += 4096) __sync_fetch_and_add(memory + offset, 0);
    LOCKED;
    state.blocks[static_cast<char *>(start)] = {bytes, type};
}

void disown(void *start) {
    LOCKED;
    state.blocks.erase(static_cast<char *>(start));
}

cudaMemoryType type_of(const void *address) {
    LOCKED;
    auto *byte = static_cast<const char *>(address);
    auto after = state.blocks.upper_bound(byte);
    if (after == state.blocks.begin()) return cudaMemoryTypeUnregistered;
    auto &[start, block] = *--after;
    return byte < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
}

// Streams

cudaError_t launch(cudaStream_t stream, Work work) {
    LOCKED;
    if (Capture *capture = capture_of(stream)) {
        if (capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
        capture->graph->nodes++;
    } else {
        // Stricter than CUDA, which would run such work at once and leave it out of the graph.
        for (auto &[_, open] : state.captures)
            if (open.thread == std::this_thread::get_id()) return spoil(open, cudaErrorStreamCaptureImplicit);
        counts().launches++;
    }
    if (!muted) enqueue(stream, work);
    return cudaSuccess;
}

cudaError_t launch_kernel(cudaStream_t stream) {
    if (!has_values() || muted) return launch(stream);
    fputs("The simulated GPU has no values for a kernel that torch launched outside its dispatch mode.\n", stderr);
    return fail(cudaErrorNotSupported);
}

cudaError_t copy(void *target, const void *source, size_t bytes, cudaStream_t stream) {
    cudaMemoryType to = type_of(target), from = type_of(source);
    bool pageable = to == cudaMemoryTypeUnregistered || from == cudaMemoryTypeUnregistered;
    {
        LOCKED;
        if (Capture *capture = capture_of(stream); capture && pageable) return spoil(*capture);
    }
    if (cudaError_t error = launch(stream, [=] { memmove(target, source, bytes); })) return error;
    if (from != cudaMemoryTypeDevice) counts().uploaded_bytes += bytes;
    if (to != cudaMemoryTypeDevice) counts().downloaded_bytes += bytes;
    // The host may touch pageable memory as soon as the call returns.
    if (pageable) run_up_to(end_of(stream));
    // A compiler's constants make this round trip even with no values.
    if (!has_values() && pageable && bytes < SMALL_BYTES && (to == cudaMemoryTypeDevice || reads_memory)) {
        memmove(target, source, bytes);
        return cudaSuccess;
    }
    // With no values, the host reads zeros. Large transfers stay free, as a copy engine's are for the host.
    if ((muted || !has_values()) && to != cudaMemoryTypeDevice && (pageable || bytes < SMALL_BYTES))
        memset(target, 0, bytes);
    return cudaSuccess;
}

cudaError_t record(cudaEvent_t event, cudaStream_t stream) {
    LOCKED;
    state.events[event] = end_of(stream);
    return cudaSuccess;
}

cudaError_t make_wait(cudaStream_t stream, cudaEvent_t event) {
    enqueue(stream, [position = position_of(event)] { run_up_to(position); });
    return cudaSuccess;
}

cudaError_t wait_for(cudaStream_t stream) {
    {
        LOCKED;
        if (Capture *capture = capture_of(stream)) return spoil(*capture);
    }
    return wait_up_to(end_of(stream));
}

cudaError_t wait_for(cudaEvent_t event) { return wait_up_to(position_of(event)); }

cudaError_t wait_for_all() {
    std::vector<Position> ends;
    {
        LOCKED;
        for (auto &[_, open] : state.captures) return spoil(open);
        for (auto &[stream, queue] : state.queues) ends.push_back({stream, queue.end()});
    }
    counts().waits++;
    for (Position end : ends) run_up_to(end);
    return cudaSuccess;
}

// Graphs

cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    LOCKED;
    if (!stream || capture_of(stream)) return fail(cudaErrorStreamCaptureUnsupported);
    auto *graph = new Graph{reinterpret_cast<long>(new_handle())};
    state.captures[stream] = {graph, mode, std::this_thread::get_id(), false};
    return cudaSuccess;
}

cudaError_t end_capture(cudaStream_t stream, Graph **graph) {
    LOCKED;
    auto ended = state.captures.extract(stream);
    if (!ended) return fail(cudaErrorIllegalState);
    *graph = ended.mapped().spoiled ? nullptr : ended.mapped().graph;
    return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaStreamCaptureStatus capture_status(cudaStream_t stream, Graph **graph) {
    LOCKED;
    Capture *capture = capture_of(stream);
    if (!capture) return cudaStreamCaptureStatusNone;
    if (graph) *graph = capture->graph;
    return capture->spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t replay(Graph *graph, cudaStream_t stream) {
    LOCKED;
    if (Capture *capture = capture_of(stream)) return spoil(*capture);
    counts().graph_launches++;
    counts().graph_nodes += graph->nodes;
    enqueue(stream, [graph] {
        for (Work &work : graph->work) work();
    });
    return launch(stream);
}

cudaError_t forbid_in_capture() {
    if (thread_capture_mode() == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    LOCKED;
    for (auto &[_, open] : state.captures) {
        bool own = open.thread == std::this_thread::get_id();
        if (open.mode == cudaStreamCaptureModeGlobal || (open.mode == cudaStreamCaptureModeThreadLocal && own))
            return spoil(open);
    }
    return cudaSuccess;
}

cudaStreamCaptureMode &thread_capture_mode() {
    thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    return mode;
}

}  // namespace device

// For driver.c: from now on NVML lists this process.
extern "C" void simulated_open_context() { device::counts(); }

// For python/simulated_gpu/.
EXPORT void simulated_mute(bool muted) { device::muted = muted; }
EXPORT void simulated_read_memory(bool reads) { device::reads_memory = reads; }
EXPORT int simulated_launch(cudaStream_t stream) { return device::launch(stream); }
EXPORT void *simulated_allocate(size_t bytes) { return device::allocate(bytes, cudaMemoryTypeDevice); }
EXPORT void simulated_release(void *start) { device::release(start); }
EXPORT void simulated_adopt(void *start, size_t bytes) { device::adopt(start, bytes, cudaMemoryTypeDevice); }
EXPORT void simulated_disown(void *start) { device::disown(start); }
EXPORT void simulated_enqueue(cudaStream_t stream, void (*run)(long), long job) {
    device::enqueue(stream, [=] { run(job); });
}
