/* One Python entry point for every operation:
 *
 *     name(**parameters, workspace=None, allocate=None, copy=None, threads=1, stream=None, matmul=None,
 *          no_split_k=0)
 *
 * In place of the parameters' keywords it takes one dict, which is quicker, and whose other entries it
 * ignores.
 *
 * It returns 0 once the operation has run, or the bytes of workspace to call it again with. Given `allocate`,
 * and no workspace or too little, it gets one itself, from allocate(the first tensor, bytes). Given `copy`,
 * it reads copy(tensor) in place of an input whose layout the kernel cannot take.
 *
 * Between its lowest and highest addresses, an output or the workspace may have no other argument's. */
#include "python/call.h"

#include <string.h>

#include "python/binding.h"
#include "python/handle.h"
#include "python/intake.h"

#define MAX_OPERATIONS 64
#define MAX_TENSORS 176
#define BUFFER_WRITABLE 0x200 /* PyBUF_WRITE, which the stable ABI names only from Python 3.11 */

static const fl_operation *operations[MAX_OPERATIONS];
static PyObject *parameter_names[MAX_OPERATIONS]; /* lists of interned strings, in the tables' order */
static long long call_counts[MAX_OPERATIONS];

typedef struct {
    intake_tensor intake;
    PyObject *object, *copy; /* the second is owned, and stands in for the first */
    const char *name;
    bool is_written;
} argument;

typedef struct {
    taker taker;
    const fl_operation *op;
    fl_context context;
    _Alignas(max_align_t) char args[FL_MAX_ARGS_BYTES];
    argument tensors[MAX_TENSORS];
    int tensor_count;
    PyObject *matmul, *allocate, *copy;
    PyObject *names, *dict; /* the second is our own copy, which no callback can empty */
    handle *decoder;        /* if the operation has one */
    PyThreadState *thread;  /* while the GIL is released */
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

static bool take_tensor(invocation *call, PyObject *object, const char *name, unsigned access,
                        const fl_tensor **view) {
    *view = NULL;
    if (object == Py_None) return true;
    if (call->tensor_count == MAX_TENSORS) return PyErr_Format(PyExc_TypeError, "there are too many tensors");
    argument *tensor = &call->tensors[call->tensor_count++];
    tensor->object = object, tensor->copy = NULL, tensor->name = name,
    tensor->is_written = access & FL_WRITTEN;
    *view = &tensor->intake.view;
    return intake_take(object, name, &tensor->intake);
}

static bool take_object(taker *t, const fl_parameter *p, PyObject *object, void *member) {
    invocation *call = (invocation *)t;
    if (p->kind == FL_TENSOR_PARAMETER) return take_tensor(call, object, p->name, p->access, member);
    if (p->kind == FL_HALVES_PARAMETER) return take_halves(t, p, object, member);
    if (!(call->decoder = handle_claim(object, p->name))) return false;
    *(fl_decoder **)member = call->decoder->decoder;
    return true;
}

static bool take_context(invocation *call, const char *name, PyObject *value, PyObject **workspace) {
    fl_context *context = &call->context;
    if (strcmp(name, "workspace") == 0) {
        *workspace = value;
    } else if (strcmp(name, "threads") == 0) {
        const long threads = PyLong_AsLong(value);
        context->threads = threads < 1 ? 1 : threads > 1024 ? 1024 : (int)threads;
    } else if (strcmp(name, "stream") == 0) {
        if (value != Py_None) context->stream = PyLong_AsVoidPtr(value);
    } else if (strcmp(name, "matmul") == 0) {
        call->matmul = value;
        context->matmul = value == Py_None ? NULL : call_matmul;
    } else if (strcmp(name, "allocate") == 0) {
        call->allocate = value;
    } else if (strcmp(name, "copy") == 0) {
        call->copy = value;
    } else if (strcmp(name, "no_split_k") == 0) {
        context->no_split_k = (unsigned)PyLong_AsUnsignedLong(value);
    } else {
        PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument '%s'", call->op->name, name);
    }
    return !PyErr_Occurred();
}

static bool take_dict(invocation *call, PyObject *dict) {
    if (!(call->dict = PyDict_Copy(dict))) return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(call->names); i++) {
        PyObject *value = PyDict_GetItem(call->dict, PyList_GetItem(call->names, i));
        if (value && !take_value(&call->taker, &call->op->parameters[i], value, call->args)) return false;
    }
    return true;
}

static bool take_arguments(invocation *call, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const fl_parameter *const table = call->op->parameters, *latest = NULL;
    memset(call->args, 0, call->op->args_bytes);
    if (count > 1 || (count && !PyDict_Check(args[0])))
        return PyErr_Format(PyExc_TypeError, "%s() takes its arguments by name, as keywords or in one dict",
                            call->op->name);
    if (count && !take_dict(call, args[0])) return false;
    PyObject *workspace = Py_None;
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++) {
        const char *name = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(keywords, i), NULL);
        if (!name) return false;
        const fl_parameter *p = call->dict ? NULL : find_parameter(table, latest, name);
        if (p ? !take_value(&call->taker, latest = p, args[count + i], call->args)
              : !take_context(call, name, args[count + i], &workspace))
            return false;
    }
    for (int i = 0; !call->context.stream && i < call->tensor_count; i++) {
        if (!call->tensors[i].intake.api) continue;
        if (!intake_current_stream(&call->tensors[i].intake, &call->context.stream)) return false;
        break;
    }
    return take_tensor(call, workspace, "workspace", FL_WRITTEN, &call->context.workspace);
}

/* A decoder goes on using the tensors among its parameters. */
static bool keep_tensors(const invocation *call) {
    for (const argument *t = call->tensors; t < call->tensors + call->tensor_count; t++) {
        PyObject *owner = t->intake.capsule ? t->intake.capsule : t->copy ? t->copy : t->object;
        if (&t->intake.view != call->context.workspace && PyList_Append(call->decoder->kept, owner) < 0)
            return false;
    }
    return true;
}

/* ---- Running ---- */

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
    span spans[MAX_TENSORS];
    for (int i = 0; i < call->tensor_count; i++) {
        const span s = spans[i] = span_of(&call->tensors[i].intake.view);
        for (int j = 0; j < i; j++)
            if (s.first < spans[j].end && spans[j].first < s.end)
                call->tensors[i].intake.view.read_only = call->tensors[j].intake.view.read_only = true;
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

/* Replaces the input that the kernel has turned down. What is written to a copy would be lost. */
static bool copy_culprit(invocation *call) {
    argument *t = call->tensors, *const end = t + call->tensor_count;
    while (t < end && &t->intake.view != call->context.culprit) t++;
    if (t == end || t->is_written || t->copy || call->copy == Py_None) return false;
    if (!(t->copy = PyObject_CallFunctionObjArgs(call->copy, t->object, NULL))) return false;
    intake_release(&t->intake);
    return intake_take(t->copy, t->name, &t->intake);
}

/* Runs the operation, with the copies and the workspace that it asks for. The caller owns `workspace`. */
static fl_status supply_and_run(invocation *call, PyObject **workspace) {
    fl_status status = run(call);
    while (status == FL_ERROR_LAYOUT && copy_culprit(call)) status = run(call);
    if (call->allocate == Py_None || !call->tensor_count || !lacks_workspace(&call->context, status))
        return status;
    *workspace = PyObject_CallFunction(call->allocate, "On", call->tensors[0].object,
                                       (Py_ssize_t)call->context.workspace_bytes);
    if (!*workspace || !take_tensor(call, *workspace, "workspace", FL_WRITTEN, &call->context.workspace))
        return status;
    status = run(call);
    if (status == FL_ERROR_BACKEND && PyErr_Occurred()) attach_to_error(*workspace);
    return status;
}

static PyObject *result_of(const invocation *call, fl_status status) {
    if (PyErr_Occurred()) return NULL; /* from a callback */
    if (status == FL_NEEDS_WORKSPACE) return PyLong_FromSize_t(call->context.workspace_bytes);
    if (status != FL_OK) return raise_status(status, call->context.error);
    return !call->decoder || keep_tensors(call) ? PyLong_FromLong(0) : NULL;
}

static PyObject *invoke(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const long index = PyLong_AsLong(self);
    invocation call;
    call.taker.take = take_object, call.op = operations[index];
    call.names = parameter_names[index], call.dict = NULL;
    call.context = (fl_context){.threads = 1, .matmul_user = &call};
    call.tensor_count = 0, call.allocate = call.copy = Py_None, call.decoder = NULL;

    PyObject *result = NULL, *workspace = NULL;
    if (take_arguments(&call, args, count, keywords)) {
        const fl_status status = supply_and_run(&call, &workspace);
        call_counts[index] += status == FL_OK;
        result = result_of(&call, status);
    }
    for (int i = 0; i < call.tensor_count; i++) {
        intake_release(&call.tensors[i].intake);
        Py_XDECREF(call.tensors[i].copy);
    }
    if (call.decoder) call.decoder->busy = false;
    Py_XDECREF(workspace);
    Py_XDECREF(call.dict);
    return result;
}

static PyObject *get_call_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *counts = PyDict_New();
    for (int i = 0; counts && operations[i]; i++) {
        PyObject *count = PyLong_FromLongLong(call_counts[i]);
        if (!count || PyDict_SetItemString(counts, operations[i]->name, count) < 0) Py_CLEAR(counts);
        Py_XDECREF(count);
    }
    return counts;
}

static PyObject *describe_table(const fl_parameter *table) {
    static const char *const kinds[] = {[FL_TENSOR_PARAMETER] = "Tensor",
                                        [FL_FLOAT_PARAMETER] = "float",
                                        [FL_INT_PARAMETER] = "int",
                                        [FL_BOOL_PARAMETER] = "bool",
                                        [FL_STRUCT_PARAMETER] = "dict"};
    static const char *const accesses[] = {
        [FL_READ] = "in", [FL_WRITTEN] = "out", [FL_READ | FL_WRITTEN] = "in-out"};
    PyObject *rows = PyList_New(0);
    for (const fl_parameter *p = table; rows && p && p->name; p++) {
        const char *kind = p->kind < sizeof kinds / sizeof *kinds ? kinds[p->kind] : NULL;
        PyObject *row = Py_BuildValue("sssN", p->name,
                                      p->count ? "list"
                                      : kind   ? kind
                                               : "object",
                                      accesses[p->access], describe_table(p->members));
        if (!row || PyList_Append(rows, row) < 0) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

static PyObject *get_parameters(PyObject *Py_UNUSED(module), PyObject *arg) {
    const char *name;
    if (!PyArg_Parse(arg, "s", &name)) return NULL;
    for (const fl_operation *op = fl_operations; op; op = op->next)
        if (strcmp(op->name, name) == 0) return describe_table(op->parameters);
    return PyErr_Format(PyExc_ValueError, "there is no operation named %R", arg);
}

static PyObject *names_of(const fl_parameter *table) {
    PyObject *names = PyList_New(0);
    for (const fl_parameter *p = table; names && p->name; p++) {
        PyObject *name = PyUnicode_InternFromString(p->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

bool add_operations(PyObject *module) {
    static PyMethodDef definitions[MAX_OPERATIONS];
    static PyMethodDef helpers[] = {
        {"call_counts", get_call_counts, METH_NOARGS, "How many times each operation has run."},
        {"parameters", get_parameters, METH_O,
         "An operation's table, as rows of (name, type, access, members)."},
        {0}};
    bool ok = arguments_init() && PyModule_AddFunctions(module, helpers) == 0;
    int i = 0;
    for (const fl_operation *op = fl_operations; ok && op; op = op->next, i++) {
        if (i == MAX_OPERATIONS - 1) return PyErr_Format(PyExc_ImportError, "raise MAX_OPERATIONS");
        if (!(parameter_names[i] = names_of(op->parameters))) return false;
        operations[i] = op;
        definitions[i] = (PyMethodDef){op->name, (PyCFunction)(void (*)(void))invoke,
                                       METH_FASTCALL | METH_KEYWORDS, "See fusedlm.h for the parameters."};
        PyObject *index = PyLong_FromLong(i);
        PyObject *function = index ? PyCFunction_NewEx(&definitions[i], index, NULL) : NULL;
        ok = PyModule_AddObjectRef(module, op->name, function) == 0;
        Py_XDECREF(function);
        Py_XDECREF(index);
    }
    return ok;
}
