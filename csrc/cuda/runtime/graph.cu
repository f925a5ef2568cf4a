// Records a sequence of launches, and makes a CUDA graph of each long run of kernels in it, which the host
// can then repeat for the price of one. Whatever is in no graph is launched on its own.
#include "cuda/runtime/graph.cuh"

#include <stdlib.h>

namespace fl {
namespace {

// A graph's first kernel gets no programmatic dependent launch, which fewer kernels would not make up for.
constexpr int FEWEST_NODES = 8;

struct Item {
    void *gemm;            // or else:
    Launch launch;         // whose arguments it owns
    cudaGraphExec_t graph; // optional: stands for `nodes` items, from this one on
    int nodes;
};

struct Recording {
    Item *items;
    int count, capacity;
};

fl_status out_of_memory(const fl_call *call) {
    return fl_fail(call->context, FL_ERROR_BACKEND, "there is no memory to record a launch");
}

// Launches of its graph still finish.
void release(const Item &item) {
    if (item.graph) {
        SetupGuard guard;
        cudaGraphExecDestroy(item.graph);
    }
    if (item.gemm) free_gemm(item.gemm);
    free(item.launch.arguments);
}

fl_status append(const fl_call *call, const Item &item) {
    Recording &r = *(Recording *)call->recording;
    if (r.count == r.capacity) {
        const int capacity = 2 * r.capacity + 64;
        Item *items = (Item *)realloc((void *)r.items, capacity * sizeof(Item));
        if (!items) return release(item), out_of_memory(call);
        r.items = items, r.capacity = capacity;
    }
    r.items[r.count++] = item;
    return FL_OK;
}

// Null if it cannot be made.
cudaGraphExec_t graph_of(const Item *items, int count) {
    SetupGuard guard;
    cudaGraph_t source;
    if (cudaGraphCreate(&source, 0)) return nullptr;
    cudaGraphNode_t last = nullptr;
    cudaGraphExec_t graph = nullptr;
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = append_node(source, last, items[i].launch, &last) == cudaSuccess;
    ok = ok && cudaGraphInstantiate(&graph, source, 0) == cudaSuccess;
    cudaGraphDestroy(source);
    return ok ? graph : nullptr;
}

void make_graphs(Recording &r) {
    for (int first = 0, end; first < r.count; first = end + 1) {
        for (end = first; end < r.count && !r.items[end].gemm;) end++;
        if (end - first < FEWEST_NODES) continue;
        Item &item = r.items[first];
        item.nodes = end - first, item.graph = graph_of(&item, item.nodes);
    }
}

} // namespace

cudaError_t append_node(cudaGraph_t graph, cudaGraphNode_t previous, const Launch &launch,
                        cudaGraphNode_t *node) {
    const cudaKernelNodeParams parameters = parameters_of(launch);
#if CUDART_VERSION >= 12030
    if (previous && launch.grid.start == EARLY && graphs_start_early()) {
        if (const cudaError_t error = cudaGraphAddKernelNode(node, graph, nullptr, 0, &parameters))
            return error;
        cudaGraphEdgeData edge = {};
        edge.type = cudaGraphDependencyTypeProgrammatic, edge.from_port = cudaGraphKernelNodePortProgrammatic;
#if CUDART_VERSION >= 13000
        return cudaGraphAddDependencies(graph, &previous, node, &edge, 1);
#else
        return cudaGraphAddDependencies_v2(graph, &previous, node, &edge, 1);
#endif
    }
#endif
    return cudaGraphAddKernelNode(node, graph, previous ? &previous : nullptr, previous ? 1 : 0, &parameters);
}

fl_status add_to_recording(const fl_call *call, Launch launch) {
    void *memory = malloc(argument_bytes(launch));
    return memory ? append(call, {nullptr, with_arguments_in(memory, launch), nullptr, 0})
                  : out_of_memory(call);
}

fl_status add_gemm_to_recording(const fl_call *call, void *gemm) {
    return append(call, {gemm, {}, nullptr, 0});
}

fl_status record(const fl_call *call, fl_work_fn *work, const void *job, void **recording) {
    fl_call noted = *call;
    if (!(noted.recording = calloc(1, sizeof(Recording)))) return out_of_memory(call);
    if (const fl_status status = work(&noted, job)) return discard(call, noted.recording), status;
    if (allows_graphs(call)) make_graphs(*(Recording *)noted.recording);
    *recording = noted.recording;
    return FL_OK;
}

fl_status replay(const fl_call *call, void *recording) {
    const Recording &r = *(const Recording *)recording;
    for (const Item *item = r.items; item < r.items + r.count; item += item->graph ? item->nodes : 1) {
        if (item->graph)
            FL_TRY(check_cuda(call->context, cudaGraphLaunch(item->graph, stream_of(call)),
                              "replaying a graph"));
        else
            FL_TRY(item->gemm ? run_gemm(call, item->gemm) : launch_at_once(call, item->launch));
    }
    return FL_OK;
}

fl_status discard(const fl_call *, void *recording) {
    Recording *r = (Recording *)recording;
    for (int i = 0; i < r->count; i++) release(r->items[i]);
    free(r->items);
    free(r);
    return FL_OK;
}

} // namespace fl
