/* One Python entry point for every operation:
 *
 *     name(*parameters, workspace=None, allocate=None, threads=1, stream=None, matmul=None, memory=None,
 *          no_split_k=0)
 *
 * It returns 0 once the operation has run, or the bytes of workspace to call it again with. Given `allocate`,
 * and no workspace or too little, it gets one itself, from allocate(memory or the first parameter, bytes).
 *
 * Between its lowest and highest addresses, an output or the workspace may have no other argument's.
 *
 * Given `memory`, a uint8 vector, a tensor parameter may be a contiguous piece of it: a tuple of the offset
 * in bytes, a floating fl_dtype, and the sizes. That is far quicker than making a tensor. */
#include "python/handle.h"
#include "python/intake.h"
#include "python/operations.h"

#define MAX_OPERATIONS 48
#define BUFFER_WRITABLE 0x200 /* PyBUF_WRITE, which the stable ABI names only from Python 3.11 */

static PyObject *layout_error;
static long long call_counts[MAX_OPERATIONS];

typedef struct {
    const operation *op;
    fl_context context;
    _Alignas(max_align_t) char args[MAX_ARGS_BYTES];
    intake_tensor tensors[MAX_PARAMETERS + 2];
    int positions[MAX_PARAMETERS + 2]; /* of each tensor among the parameters; -1 for the workspace */
    int tensor_count;
    intake_tensor memory;
    PyObject *memory_object;
    PyObject *matmul, *allocate;
    handle *decoder;       /* if the operation has one */
    Py_ssize_t kept_count; /* of the decoder's tensors, before this call */
    PyThreadState *thread; /* while the GIL is released */
} invocation;

/* ---- The matmul callback: matmul(a, b, c, alpha, accumulate), each operand a tuple
 * (memory, dtype name, shape, strides) that is valid until it returns. ---- */

static PyObject *describe_matrix(const fl_tensor *t) {
    const int64_t extent = (t->shape[0] - 1) * t->stride[0] + (t->shape[1] - 1) * t->stride[1] + 1;
    PyObject *memory = PyMemoryView_FromMemory(t->data, extent * fl_dtype_bytes(t->dtype), BUFFER_WRITABLE);
    return Py_BuildValue("Ns(LL)(LL)", memory, fl_dtype_name(t->dtype), (long long)t->shape[0],
                         (long long)t->shape[1], (long long)t->stride[0], (long long)t->stride[1]);
}

static bool call_matmul(void *user, const fl_tensor *a, const fl_tensor *b, const fl_tensor *c, float alpha,
                        bool accumulate) {
    invocation *call = user;
    PyEval_RestoreThread(call->thread);
    PyObject *result = PyObject_CallFunction(call->matmul, "NNNfO", describe_matrix(a), describe_matrix(b),
                                             describe_matrix(c), alpha, accumulate ? Py_True : Py_False);
    const bool succeeded = result != NULL;
    Py_XDECREF(result);
    call->thread = PyEval_SaveThread();
    return succeeded;
}

/* ---- Arguments ---- */

static bool take_piece(const fl_tensor *memory, PyObject *piece, const char *name, intake_tensor *out) {
    *out = (intake_tensor){.view = {.device = memory->device, .read_only = memory->read_only}};
    fl_tensor *view = &out->view;
    const Py_ssize_t count = PyTuple_Size(piece);
    int64_t numbers[2 + FL_MAX_DIMS];
    bool ok = count >= 2 && count <= 2 + FL_MAX_DIMS;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = (numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(piece, i))) >= 0;
    if (ok && numbers[0] <= memory->shape[0] && numbers[1] <= FL_FLOAT16) {
        view->dtype = (fl_dtype)numbers[1], view->ndim = (int)count - 2;
        view->data = (char *)memory->data + numbers[0];
        int64_t elements = 1;
        for (int i = view->ndim - 1; ok && i >= 0; i--) {
            view->shape[i] = numbers[2 + i], view->stride[i] = elements;
            ok = !__builtin_mul_overflow(elements, view->shape[i], &elements);
        }
        if (ok && elements <= (memory->shape[0] - numbers[0]) / (int64_t)fl_dtype_bytes(view->dtype))
            return true;
    }
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError,
                 "%s is %R, but must be the offset, dtype and sizes of a piece of memory's %lld bytes", name,
                 piece, (long long)memory->shape[0]);
    return false;
}

/* Before the parameters, which may refer to it. */
static bool take_memory(invocation *call, PyObject *const *values, PyObject *keywords) {
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
        if (values[i] == Py_None || PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, i), "memory"))
            continue;
        const fl_tensor *view = &call->memory.view;
        call->memory_object = values[i];
        if (!intake_take(values[i], "memory", &call->memory)) return false;
        if (view->dtype == FL_UINT8 && view->ndim == 1 && view->stride[0] == 1 && view->data) return true;
        PyErr_SetString(PyExc_ValueError, "memory must be a contiguous uint8 vector that has data");
        return false;
    }
    return true;
}

static bool take_tensor(invocation *call, PyObject *object, const char *name, int position,
                        const fl_tensor **view) {
    *view = NULL;
    if (object == Py_None) return true;
    intake_tensor *tensor = &call->tensors[call->tensor_count];
    call->positions[call->tensor_count++] = position;
    *view = &tensor->view;
    if (call->memory_object && PyTuple_CheckExact(object))
        return take_piece(&call->memory.view, object, name, tensor);
    return intake_take(object, name, tensor);
}

static bool take_parameter(invocation *call, int position, PyObject *object) {
    const parameter *p = &call->op->parameters[position];
    void *field = call->args + p->offset;
    const char *needed = "";
    switch (p->kind) {
    case PARAMETER_TENSOR: return take_tensor(call, object, p->name, position, field);
    case PARAMETER_DECODER:
        if (!(call->decoder = handle_claim(object, p->name))) return false;
        *(fl_decoder **)field = call->decoder->decoder, call->kept_count = PyList_Size(call->decoder->kept);
        return true;
    case PARAMETER_FLOAT: *(float *)field = (float)PyFloat_AsDouble(object), needed = "a number"; break;
    case PARAMETER_INT: *(int64_t *)field = PyLong_AsLongLong(object), needed = "a 64-bit integer"; break;
    case PARAMETER_BOOL: *(bool *)field = PyObject_IsTrue(object) > 0, needed = "a bool"; break;
    }
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is %R, but must be %s", p->name, object, needed);
    return false;
}

static bool take_keyword(invocation *call, PyObject *name, PyObject *value) {
    fl_context *context = &call->context;
    if (PyUnicode_CompareWithASCIIString(name, "workspace") == 0)
        return take_tensor(call, value, "workspace", -1, &context->workspace);
    if (PyUnicode_CompareWithASCIIString(name, "threads") == 0) {
        const long threads = PyLong_AsLong(value);
        context->threads = threads < 1 ? 1 : threads > 1024 ? 1024 : (int)threads;
    } else if (PyUnicode_CompareWithASCIIString(name, "stream") == 0) {
        if (value != Py_None) context->stream = PyLong_AsVoidPtr(value);
    } else if (PyUnicode_CompareWithASCIIString(name, "matmul") == 0) {
        call->matmul = value;
        context->matmul = value == Py_None ? NULL : call_matmul;
    } else if (PyUnicode_CompareWithASCIIString(name, "allocate") == 0) {
        call->allocate = value;
    } else if (PyUnicode_CompareWithASCIIString(name, "no_split_k") == 0) {
        context->no_split_k = (unsigned)PyLong_AsUnsignedLong(value);
    } else if (PyUnicode_CompareWithASCIIString(name, "memory") != 0) {
        PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", call->op->name, name);
    }
    return !PyErr_Occurred();
}

/* A decoder goes on using the tensors among its parameters. */
static bool keep_tensors(const invocation *call, PyObject *const *args) {
    if (call->memory_object) {
        PyErr_Format(PyExc_TypeError, "%s() keeps its tensors, so it takes no memory", call->op->name);
        return false;
    }
    for (int i = 0; i < call->tensor_count; i++) {
        PyObject *capsule = call->tensors[i].capsule;
        if (PyList_Append(call->decoder->kept, capsule ? capsule : args[call->positions[i]]) < 0)
            return false;
    }
    return true;
}

static bool take_arguments(invocation *call, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    int expected = 0;
    while (call->op->parameters[expected].name) expected++;
    if (count != expected) {
        PyErr_Format(PyExc_TypeError, "%s() takes %d positional arguments, but %zd were given",
                     call->op->name, expected, count);
        return false;
    }
    if (!take_memory(call, args + count, keywords)) return false;
    for (int i = 0; i < expected; i++)
        if (!take_parameter(call, i, args[i])) return false;
    if (call->decoder && !keep_tensors(call, args)) return false;
    for (int i = 0; i < call->tensor_count; i++) {
        if (!call->tensors[i].api) continue;
        if (!intake_current_stream(&call->tensors[i], &call->context.stream)) return false;
        break;
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++)
        if (!take_keyword(call, PyTuple_GetItem(keywords, i), args[count + i])) return false;
    return true;
}

/* ---- Results ---- */

static void raise_layout_error(const invocation *call) {
    int position = -1;
    for (int i = 0; i < call->tensor_count; i++)
        if (&call->tensors[i].view == call->context.culprit) position = call->positions[i];
    PyObject *error = PyObject_CallFunction(layout_error, "s", call->context.error);
    PyObject *value = error ? PyLong_FromLong(position) : NULL;
    if (value && PyObject_SetAttrString(error, "position", value) == 0) PyErr_SetObject(layout_error, error);
    Py_XDECREF(value);
    Py_XDECREF(error);
}

static PyObject *result_of(const invocation *call, fl_status status) {
    if (PyErr_Occurred()) return NULL; /* from a callback */
    switch (status) {
    case FL_OK: call_counts[call->op - operations]++; return PyLong_FromLong(0);
    case FL_NEEDS_WORKSPACE: return PyLong_FromSize_t(call->context.workspace_bytes);
    case FL_ERROR_LAYOUT: raise_layout_error(call); break;
    case FL_ERROR_VALUE: PyErr_SetString(PyExc_ValueError, call->context.error); break;
    case FL_ERROR_TYPE: PyErr_SetString(PyExc_TypeError, call->context.error); break;
    case FL_ERROR_INDEX: PyErr_SetString(PyExc_IndexError, call->context.error); break;
    case FL_ERROR_BACKEND: PyErr_SetString(PyExc_RuntimeError, call->context.error); break;
    }
    return NULL;
}

/* Addresses [first, end); none if the tensor is empty. Absurd sizes wrap here, and the operation rejects
 * them. */
typedef struct {
    uintptr_t first, end;
} span;

static span span_of(const fl_tensor *t) {
    const uintptr_t bytes = fl_dtype_bytes(t->dtype);
    span s = {(uintptr_t)t->data, (uintptr_t)t->data + bytes};
    for (int i = 0; i < t->ndim; i++) {
        if (t->shape[i] <= 0) return (span){0};
        *(t->stride[i] < 0 ? &s.first : &s.end) += bytes * t->stride[i] * (t->shape[i] - 1);
    }
    return s;
}

/* An output must lie apart from all else: it could overwrite what is yet to be read, such as checked labels.
 */
static void protect_overlaps(invocation *call) {
    span spans[MAX_PARAMETERS + 2];
    for (int i = 0; i < call->tensor_count; i++) {
        const span s = spans[i] = span_of(&call->tensors[i].view);
        for (int j = 0; j < i; j++)
            if (s.first < spans[j].end && spans[j].first < s.end)
                call->tensors[i].view.read_only = call->tensors[j].view.read_only = true;
    }
}

/* CUDA calls release the GIL too: a launch blocks when the queue is full. */
static fl_status run(invocation *call) {
    protect_overlaps(call);
    call->thread = PyEval_SaveThread();
    const fl_status status = call->op->run(&call->context, call->args);
    PyEval_RestoreThread(call->thread);
    return status;
}

static bool lacks_workspace(const fl_context *context, fl_status status) {
    const fl_tensor *given = context->workspace;
    if (status != FL_ERROR_VALUE || !given || given->ndim != 1) return status == FL_NEEDS_WORKSPACE;
    return (size_t)given->shape[0] < context->workspace_bytes;
}

/* The traceback of a failed callback holds views of the workspace, which a debugger may read. */
static void attach_to_error(PyObject *workspace) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (PyObject_SetAttrString(value, "_workspace", workspace) < 0) PyErr_Clear();
    PyErr_Restore(type, value, traceback);
}

static PyObject *invoke(PyObject *index, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    invocation call;
    call.op = &operations[PyLong_AsLong(index)];
    call.context = (fl_context){.threads = 1, .matmul_user = &call};
    call.tensor_count = 0, call.allocate = Py_None, call.decoder = NULL, call.memory_object = NULL;

    PyObject *result = NULL, *workspace = NULL;
    if (take_arguments(&call, args, count, keywords)) {
        fl_status status = run(&call);
        if (call.allocate != Py_None && lacks_workspace(&call.context, status)) {
            workspace =
                PyObject_CallFunction(call.allocate, "On", call.memory_object ? call.memory_object : args[0],
                                      (Py_ssize_t)call.context.workspace_bytes);
            if (workspace && take_tensor(&call, workspace, "workspace", -1, &call.context.workspace))
                status = run(&call);
        }
        if (workspace && status == FL_ERROR_BACKEND && PyErr_Occurred()) attach_to_error(workspace);
        result = result_of(&call, status);
    }
    /* The caller and the intake still hold these, so no destructor runs. */
    if (call.decoder && !result) PyList_SetSlice(call.decoder->kept, call.kept_count, PY_SSIZE_T_MAX, NULL);
    for (int i = 0; i < call.tensor_count; i++) intake_release(&call.tensors[i]);
    if (call.memory_object) intake_release(&call.memory);
    if (call.decoder) call.decoder->busy = false;
    Py_XDECREF(workspace);
    return result;
}

static PyObject *get_call_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *counts = PyDict_New();
    for (int i = 0; counts && i < operation_count; i++) {
        PyObject *count = PyLong_FromLongLong(call_counts[i]);
        if (!count || PyDict_SetItemString(counts, operations[i].name, count) < 0) Py_CLEAR(counts);
        Py_XDECREF(count);
    }
    return counts;
}

bool add_operations(PyObject *module) {
    static PyMethodDef definitions[MAX_OPERATIONS];
    static PyMethodDef helpers[] = {
        {"call_counts", get_call_counts, METH_NOARGS, "How many times each operation has run."}, {0}};

    layout_error = PyErr_NewExceptionWithDoc(
        "fusedlm._C.LayoutError",
        "The argument at `position` has strides or an alignment that the kernel cannot take.",
        PyExc_ValueError, NULL);
    bool ok = operation_count <= MAX_OPERATIONS &&
              PyModule_AddObjectRef(module, "LayoutError", layout_error) == 0 &&
              PyModule_AddFunctions(module, helpers) == 0;
    for (int i = 0; ok && i < operation_count; i++) {
        definitions[i] = (PyMethodDef){operations[i].name, (PyCFunction)(void (*)(void))invoke,
                                       METH_FASTCALL | METH_KEYWORDS, "See fusedlm.h for the parameters."};
        PyObject *index = PyLong_FromLong(i);
        PyObject *function = index ? PyCFunction_NewEx(&definitions[i], index, NULL) : NULL;
        ok = PyModule_AddObjectRef(module, operations[i].name, function) == 0;
        Py_XDECREF(function);
        Py_XDECREF(index);
    }
    return ok;
}
