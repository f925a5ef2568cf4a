/* What a checked call needs in order to run: pieces of the workspace, and its device. */
#include <inttypes.h>

#include "ops/check.h"

fl_operation *fl_operations;

void *fl_push(fl_arena *arena, size_t bytes) {
    void *piece = bytes ? (void *)(arena->base + arena->used) : NULL;
    arena->used += fl_round_up(bytes, FL_WORKSPACE_ALIGNMENT);
    if (arena->used > arena->peak) arena->peak = arena->used;
    return piece;
}

/* The pieces are free again once the kernel that asked for them has run. */
static fl_status reserve_in_sequence(const fl_call *call, int count, const size_t *bytes, void **pieces) {
    fl_arena *arena = call->arena;
    const size_t used = arena->used, planned = arena->peak;
    for (int i = 0; i < count; i++) pieces[i] = fl_push(arena, bytes[i]);
    arena->used = used;
    if (arena->dry_run) return FL_NEEDS_WORKSPACE;
    if (arena->peak == planned) return FL_OK;
    return fl_fail(call->context, FL_ERROR_BACKEND, "the choice of kernels changed during the call");
}

fl_status fl_reserve(const fl_call *call, int count, const size_t *bytes, void **pieces) {
    if (call->arena) return reserve_in_sequence(call, count, bytes, pieces);
    size_t total = 0;
    for (int i = 0; i < count; i++) {
        total += fl_round_up(bytes[i], FL_WORKSPACE_ALIGNMENT);
        pieces[i] = NULL;
    }
    if (total == 0) return FL_OK;
    total += FL_WORKSPACE_ALIGNMENT; /* the workspace itself may start anywhere */

    const fl_tensor *workspace = call->context->workspace;
    call->context->workspace_bytes = total;
    if (!workspace) return FL_NEEDS_WORKSPACE;
    FL_TRY(fl_check(call, "workspace", workspace, FL_DTYPE(FL_UINT8) | FL_OUTPUT | FL_CONTIGUOUS,
                    FL_SHAPE(FL_ANY)));
    FL_REQUIRE(call, (size_t)workspace->shape[0] >= total,
               "workspace has %" PRId64 " bytes, but %zu are needed", workspace->shape[0], total);

    char *next = (char *)workspace->data + -(uintptr_t)workspace->data % FL_WORKSPACE_ALIGNMENT;
    for (int i = 0; i < count; i++) {
        if (bytes[i]) pieces[i] = next;
        next += fl_round_up(bytes[i], FL_WORKSPACE_ALIGNMENT);
    }
    return FL_OK;
}

fl_status fl_enter(fl_call *call) { return call->backend->enter ? call->backend->enter(call) : FL_OK; }

fl_status fl_leave(fl_call *call, fl_status status) {
    return call->backend->leave ? call->backend->leave(call, status) : status;
}
