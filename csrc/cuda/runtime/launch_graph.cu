// Launches the kernels of one call as a CUDA graph, for a step that waits for the host.
//
// The graph is not a recording: each node is given its grid and arguments anew, which with the graph's launch
// takes a third as long as launching the kernels. So one graph serves every layer, length and address, and
// computes what separate launches would. Those take over whenever there is no graph to be had.
#include <pthread.h>

#include "cuda/runtime/graph.cuh"

namespace fl {
namespace {

constexpr int MAX_LAUNCHES = 24, KNOWN_GRAPHS = 64;

struct Queue {
    int count = 0;
    size_t used = 0;
    Launch launches[MAX_LAUNCHES];
    alignas(void *) char memory[32 << 10]; // for their arguments
};

// What a graph is made for. Launches of one graph run in turn, so each stream has its own. Compared as bytes.
struct Outline {
    unsigned long long stream;
    int device, count;
    struct {
        const void *kernel;
        unsigned threads[3];
        int shared_bytes;
        int64_t start;
    } nodes[MAX_LAUNCHES];
};

struct Graph {
    bool claimed; // by one thread, which alone may use the rest
    Outline outline;
    cudaGraph_t source;
    cudaGraphExec_t executable; // null if it could not be made
    cudaGraphNode_t nodes[MAX_LAUNCHES];
};

Graph graphs[KNOWN_GRAPHS];
unsigned graphs_made;
pthread_mutex_t graphs_mutex = PTHREAD_MUTEX_INITIALIZER;

bool build(Graph &graph, const Queue &queue) {
    if (cudaGraphCreate(&graph.source, 0)) return false;
    for (int i = 0; i < queue.count; i++)
        if (append_node(graph.source, i ? graph.nodes[i - 1] : nullptr, queue.launches[i], &graph.nodes[i]))
            return false;
    return cudaGraphInstantiate(&graph.executable, graph.source, 0) == cudaSuccess;
}

// Launches of the old graph still finish.
void rebuild(Graph &graph, const Queue &queue) {
    SetupGuard guard;
    if (graph.executable) cudaGraphExecDestroy(graph.executable);
    if (graph.source) cudaGraphDestroy(graph.source);
    graph.source = nullptr;
    if (!build(graph, queue)) graph.executable = nullptr;
}

// The queue's graph, which may take the place of the oldest. Null if another thread has claimed that.
Graph *claim(const fl_call *call, const Queue &queue) {
    Outline outline = {0, call->device.index, queue.count, {}};
    if (cudaStreamGetId(stream_of(call), &outline.stream)) return nullptr;
    for (int i = 0; i < queue.count; i++) {
        const Grid &grid = queue.launches[i].grid;
        const auto [x, y, z] = grid.threads;
        outline.nodes[i] = {queue.launches[i].kernel, {x, y, z}, grid.shared_bytes, grid.start};
    }

    pthread_mutex_lock(&graphs_mutex);
    Graph *graph = graphs, *const end = graphs + fl_min(graphs_made, KNOWN_GRAPHS);
    while (graph < end && memcmp(&graph->outline, &outline, sizeof outline)) graph++;
    const bool is_new = graph == end;
    if (is_new) graph = &graphs[graphs_made++ % KNOWN_GRAPHS];
    const bool is_free = !__atomic_exchange_n(&graph->claimed, true, __ATOMIC_ACQUIRE);
    if (is_new && is_free) graph->outline = outline;
    pthread_mutex_unlock(&graphs_mutex);

    if (is_new && is_free) rebuild(*graph, queue);
    return is_free ? graph : nullptr;
}

// Changing a node leaves the graph's earlier launches as they were, even those that have yet to run.
bool launch_as_graph(const fl_call *call, const Queue &queue) {
    Graph *graph = claim(call, queue);
    if (!graph) return false;
    bool ok = graph->executable;
    for (int i = 0; ok && i < queue.count; i++) {
        const cudaKernelNodeParams parameters = parameters_of(queue.launches[i]);
        ok = cudaGraphExecKernelNodeSetParams(graph->executable, graph->nodes[i], &parameters) == cudaSuccess;
    }
    ok = ok && cudaGraphLaunch(graph->executable, stream_of(call)) == cudaSuccess;
    __atomic_store_n(&graph->claimed, false, __ATOMIC_RELEASE);
    return ok;
}

} // namespace

fl_status flush_queue(const fl_call *call) {
    Queue *queue = (Queue *)call->queue;
    if (!queue) return FL_OK;
    if (queue->count < 2 || !launch_as_graph(call, *queue))
        for (int i = 0; i < queue->count; i++) FL_TRY(launch_at_once(call, queue->launches[i]));
    queue->count = 0, queue->used = 0;
    return FL_OK;
}

fl_status add_to_queue(const fl_call *call, Launch launch) {
    Queue &queue = *(Queue *)call->queue;
    const size_t bytes = argument_bytes(launch);
    if (queue.count == MAX_LAUNCHES || queue.used + bytes > sizeof queue.memory) FL_TRY(flush_queue(call));
    queue.launches[queue.count++] = with_arguments_in(queue.memory + queue.used, launch);
    queue.used += fl_round_up(bytes, sizeof(void *));
    return FL_OK;
}

fl_status run_as_graph(fl_call *call, fl_work_fn *work, const void *job) {
    if (is_captured(call) || !allows_graphs(call)) return work(call, job);
    Queue queue;
    call->queue = &queue;
    fl_status status = work(call, job);
    if (status == FL_OK) status = flush_queue(call);
    call->queue = nullptr;
    return status;
}

} // namespace fl
