#include "python/binding.h"

#include <string.h>

#include "ops/blocks/half.h"

#define MAX_SLOTS 72

static const char capsule_name[] = "fusedlm.half";

typedef struct {
    const fl_parameter *parameter;
    size_t offset; /* in the half */
    Py_ssize_t place;
} slot;

typedef struct {
    fl_half half; /* with no tensors */
    int slot_count;
    slot slots[MAX_SLOTS];
} binding;

/* ---- Binding ---- */

typedef struct {
    taker taker;
    binding *binding;
    fl_tensor outlines[MAX_SLOTS]; /* with shapes and dtypes, and a made-up address */
} binder;

static bool take_core(binder *b, PyObject *dict, fl_core_parameters *core) {
    PyObject *members = PyDict_Check(dict) ? PyDict_Copy(dict) : NULL;
    PyObject *kind = members ? PyDict_GetItemString(members, "kind") : NULL;
    for (const fl_core *known = fl_cores; kind && PyUnicode_Check(kind) && known; known = known->next)
        if (PyUnicode_CompareWithASCIIString(kind, known->name) == 0) core->kind = known;
    if (!core->kind) PyErr_Format(PyExc_TypeError, "core is %R, but must be a dict with a known kind", dict);
    const bool ok =
        core->kind && PyDict_DelItemString(members, "kind") == 0 &&
        take_struct(&b->taker, core->kind->name, core->kind->parameters, members, core->parameters);
    Py_XDECREF(members);
    return ok;
}

static bool take_slot(binder *b, const fl_parameter *p, PyObject *list, const fl_tensor **member) {
    const Py_ssize_t count = PyList_Check(list) ? PyList_Size(list) : 0;
    int64_t numbers[2 + FL_MAX_DIMS];
    bool ok = count >= 1 && count <= 2 + FL_MAX_DIMS && b->binding->slot_count < MAX_SLOTS;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = (numbers[i] = PyLong_AsLongLong(PyList_GetItem(list, i))) >= 0;
    if (!ok) {
        PyErr_Clear();
        return PyErr_Format(PyExc_TypeError, "%s is %R, but must list a place, a dtype and sizes", p->name,
                            list);
    }
    fl_tensor *outline = &b->outlines[b->binding->slot_count];
    b->binding->slots[b->binding->slot_count++] =
        (slot){p, (char *)member - (char *)&b->binding->half, numbers[0]};
    if (count == 1) return true;

    *outline = (fl_tensor){(void *)FL_WORKSPACE_ALIGNMENT, (fl_dtype)numbers[1], .ndim = (int)count - 2};
    uint64_t stride = 1; /* absurd sizes may wrap here; the checks reject them */
    for (int i = outline->ndim - 1; i >= 0; stride *= (uint64_t)outline->shape[i--])
        outline->shape[i] = numbers[2 + i], outline->stride[i] = (int64_t)stride;
    *member = outline;
    return true;
}

static bool take_outline(taker *t, const fl_parameter *p, PyObject *value, void *member) {
    return p->kind == FL_CORE_PARAMETER ? take_core((binder *)t, value, member)
                                        : take_slot((binder *)t, p, value, member);
}

static const fl_tensor **member_of(fl_half *half, const slot *s) {
    return (const fl_tensor **)((char *)half + s->offset);
}

static void destroy(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, capsule_name)); }

PyObject *bind_half(PyObject *Py_UNUSED(module), PyObject *dict) {
    binder b = {{take_outline}, PyMem_Calloc(1, sizeof(binding)), {{0}}};
    PyObject *capsule = b.binding ? PyCapsule_New(b.binding, capsule_name, destroy) : PyErr_NoMemory();
    if (!capsule) PyMem_Free(b.binding);

    PyObject *result = NULL;
    if (capsule && take_struct(&b.taker, "the half", fl_half_table, dict, &b.binding->half)) {
        fl_context context = {0};
        fl_half_sizes sizes;
        const fl_status status = fl_bind_half(&context, &b.binding->half, &sizes);
        for (int i = 0; i < b.binding->slot_count; i++)
            *member_of(&b.binding->half, &b.binding->slots[i]) = NULL;
        result = status == FL_OK ? Py_BuildValue("OnnLn", capsule, (Py_ssize_t)sizes.row_bytes,
                                                 (Py_ssize_t)sizes.fixed_bytes, (long long)sizes.state_cols,
                                                 (Py_ssize_t)sizes.cast_bytes)
                                 : raise_status(status, context.error);
    }
    Py_XDECREF(capsule);
    return result;
}

/* ---- Calls ---- */

bool take_halves(taker *t, const fl_parameter *p, PyObject *pair, fl_halves *halves) {
    const bool is_pair = PyTuple_Check(pair) && Py_SIZE(pair) == 2;
    PyObject *bindings = is_pair ? PyTuple_GetItem(pair, 0) : NULL,
             *tensors = is_pair ? PyTuple_GetItem(pair, 1) : NULL;
    if (!is_pair || !PyTuple_Check(bindings) || !PyTuple_Check(tensors) || Py_SIZE(bindings) > FL_MAX_HALVES)
        return PyErr_Format(PyExc_TypeError, "%s must be a tuple of at most %d bindings, and one of tensors",
                            p->name, FL_MAX_HALVES);

    for (halves->count = 0; halves->count < Py_SIZE(bindings); halves->count++) {
        const binding *b = PyCapsule_GetPointer(PyTuple_GetItem(bindings, halves->count), capsule_name);
        if (!b) return PyErr_Format(PyExc_TypeError, "each binding in %s must come from bind_half", p->name);
        fl_half *half = memcpy(&halves->of[halves->count], &b->half, sizeof *half);
        for (const slot *s = b->slots; s < b->slots + b->slot_count; s++) {
            fl_parameter tensor = *s->parameter;
            tensor.access |= p->access;
            if (s->place >= Py_SIZE(tensors))
                return PyErr_Format(PyExc_TypeError, "%s has %zd tensors, but a binding reads number %zd",
                                    p->name, Py_SIZE(tensors), s->place);
            if (!t->take(t, &tensor, PyTuple_GetItem(tensors, s->place), member_of(half, s))) return false;
        }
    }
    return true;
}

PyObject *core_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *counts = PyDict_New();
    for (const fl_core *core = fl_cores; counts && core; core = core->next) {
        PyObject *pair = Py_BuildValue("LL", core->passes[0], core->passes[1]);
        if (!pair || PyDict_SetItemString(counts, core->name, pair) < 0) Py_CLEAR(counts);
        Py_XDECREF(pair);
    }
    return counts;
}
