#include "python/describe.h"

#include "python/intake.h"

/* Beyond these, the tree has a cycle or holds someone's data. A layer with LoRA takes 4000 words. */
enum { MAX_DEPTH = 24, MAX_WORDS = 1 << 22 };
enum { MAX_NAMES = 8 };
/* No object has such an address. */
enum { EMPTY_DICT = 1, OPEN_DICT, OPEN_SEQUENCE, OPEN_MODULE, OPEN_RECORD, CLOSE, TENSOR };

static PyObject *requires_grad_name, *is_neg_name;
static PyTypeObject *ordered_dict;

typedef struct {
    PyTypeObject *module_type;
    PyObject *tensor_types, *record_types, *kept, *tensors;
    PyObject *places; /* in `tensors`, by address */
    int open_records;
    uintptr_t *words;
    size_t count, capacity;
    const PyObject *ignored[MAX_NAMES];
} description;

bool describe_init(void) {
    if (!requires_grad_name) requires_grad_name = PyUnicode_InternFromString("requires_grad");
    if (!is_neg_name) is_neg_name = PyUnicode_InternFromString("is_neg");
    if (!ordered_dict) {
        PyObject *collections = PyImport_ImportModule("_collections");
        if (collections) ordered_dict = (PyTypeObject *)PyObject_GetAttrString(collections, "OrderedDict");
        Py_XDECREF(collections);
    }
    return requires_grad_name && is_neg_name && ordered_dict;
}

static bool grow(description *d) {
    if (d->capacity >= MAX_WORDS) return false;
    const size_t capacity = d->capacity ? 4 * d->capacity : 1024;
    uintptr_t *words = PyMem_Realloc(d->words, capacity * sizeof *words);
    if (words) d->words = words, d->capacity = capacity;
    return words != NULL;
}

static inline bool put(description *d, uintptr_t word) {
    if (d->count == d->capacity && !grow(d)) return false;
    d->words[d->count++] = word;
    return true;
}

static bool put_address(description *d, PyObject *object) {
    return put(d, (uintptr_t)object) && (!d->kept || PyList_Append(d->kept, object) == 0);
}

static bool is_among(PyObject *types, PyTypeObject *type) {
    for (Py_ssize_t i = 0; i < Py_SIZE(types); i++)
        if ((PyObject *)type == PyTuple_GetItem(types, i)) return true;
    return false;
}

/* A tensor is listed once. Its place shows which members share it. */
static bool put_place(description *d, PyObject *tensor) {
    PyObject *address = PyLong_FromVoidPtr(tensor), *next = PyLong_FromSsize_t(Py_SIZE(d->tensors));
    PyObject *known = address && next ? PyDict_GetItem(d->places, address) : NULL;
    bool ok = known || (address && next && PyDict_SetItem(d->places, address, next) == 0 &&
                        PyList_Append(d->tensors, tensor) == 0);
    ok = ok && put(d, TENSOR) && put(d, PyLong_AsSize_t(known ? known : next));
    Py_XDECREF(address);
    Py_XDECREF(next);
    return ok;
}

static bool put_object(description *d, PyObject *object, int depth);

/* Members are borrowed, which is safe since the walk runs no Python code: the collector is off. */
static bool put_member(description *d, PyObject *member, int depth) {
    if (member == Py_None || member == Py_True || member == Py_False) return put(d, (uintptr_t)member);
    if (!member || depth == MAX_DEPTH) return false;
    if (Py_TYPE(member) == ordered_dict || PyDict_CheckExact(member)) /* as most are, having no hooks */
        if (PyDict_Size(member) == 0) return put(d, EMPTY_DICT);
    return put_object(d, member, depth + 1);
}

static bool put_dict(description *d, PyObject *dict, int depth) {
    PyObject *key, *value;
    bool ok = put(d, OPEN_DICT);
    for (Py_ssize_t place = 0; ok && PyDict_Next(dict, &place, &key, &value);)
        ok = put_address(d, key) && put_member(d, value, depth);
    return ok && put(d, CLOSE);
}

static bool is_ignored(const description *d, const PyObject *name) {
    bool found = false;
    for (int i = 0; i < MAX_NAMES; i++) found |= name == d->ignored[i];
    return found;
}

/* The time goes to cache misses, since nothing else reads a fused layer's modules. So they are overlapped. */
static bool put_attributes(description *d, PyObject *state, int depth) {
    enum { BATCH = 32 };
    PyObject *names[BATCH], *values[BATCH];
    bool ok = true, more = true;
    for (Py_ssize_t place = 0; ok && more;) {
        int count = 0;
        while (count < BATCH && (more = PyDict_Next(state, &place, &names[count], &values[count])))
            if (!is_ignored(d, names[count])) __builtin_prefetch(values[count++]);
        for (int i = 0; ok && i < count; i++)
            ok = put_address(d, names[i]) && put_member(d, values[i], depth);
    }
    return ok && put(d, CLOSE);
}

static bool put_sequence(description *d, PyObject *sequence, PyObject *(*item)(PyObject *, Py_ssize_t),
                         int depth) {
    bool ok = put(d, OPEN_SEQUENCE);
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(sequence); i++) ok = put_member(d, item(sequence, i), depth);
    return ok && put(d, CLOSE);
}

static bool put_object(description *d, PyObject *object, int depth) {
    PyTypeObject *type = Py_TYPE(object);
    const unsigned long flags = PyType_GetFlags(type);
    if (flags & Py_TPFLAGS_DICT_SUBCLASS) return put_dict(d, object, depth);
    if (flags & Py_TPFLAGS_LIST_SUBCLASS) return put_sequence(d, object, PyList_GetItem, depth);
    if (flags & Py_TPFLAGS_TUPLE_SUBCLASS) return put_sequence(d, object, PyTuple_GetItem, depth);
    if (!(flags & Py_TPFLAGS_HEAPTYPE)) return put_address(d, object);
    const bool is_tensor = is_among(d->tensor_types, type), is_record = is_among(d->record_types, type);
    if (is_tensor && !put_place(d, object)) return false;
    if (!is_record && !PyType_IsSubtype(type, d->module_type)) return is_tensor || put_address(d, object);
    if (!is_record && d->open_records) return put(d, OPEN_MODULE) && put(d, CLOSE); /* the record's owner */

    PyObject *state = PyObject_GenericGetDict(object, NULL);
    d->open_records += is_record;
    const bool ok = state && put(d, is_record ? OPEN_RECORD : OPEN_MODULE) &&
                    put_address(d, (PyObject *)type) && put_attributes(d, state, depth);
    d->open_records -= is_record;
    Py_XDECREF(state);
    return ok;
}

static bool put_flag(description *d, PyObject *flag) {
    const bool ok = flag && put(d, flag == Py_True);
    Py_XDECREF(flag);
    return ok;
}

static bool put_tensor(description *d, PyObject *tensor) {
    intake_tensor taken;
    const fl_tensor *t = &taken.view;
    bool ok = intake_take(tensor, "tensor", &taken);
    intake_release(&taken);
    ok = ok && put(d, (uintptr_t)t->device.index << 24 | t->device.type << 16 | t->dtype << 8 | t->ndim);
    for (int i = 0; ok && i < t->ndim; i++) ok = put(d, (uintptr_t)t->shape[i]);
    return ok && put_flag(d, PyObject_GetAttr(tensor, requires_grad_name)) &&
           put_flag(d, PyObject_CallMethodObjArgs(tensor, is_neg_name, NULL));
}

PyObject *describe(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    PyObject *kept = count == 6 && args[5] != Py_None ? args[5] : NULL;
    const bool typed = count >= 5 && PyType_Check(args[1]) && PyTuple_Check(args[2]) &&
                       PyTuple_Check(args[3]) && PyTuple_Check(args[4]);
    if (!typed || count > 6 || Py_SIZE(args[4]) > MAX_NAMES || (kept && !PyList_Check(kept)))
        return PyErr_Format(PyExc_TypeError,
                            "describe() takes an object, a type, two tuples of types, a tuple of at most %d "
                            "names, and a list or None",
                            MAX_NAMES);

    description d = {(PyTypeObject *)args[1], args[2], args[3], kept, PyList_New(0), .places = PyDict_New()};
    for (Py_ssize_t i = 0; i < Py_SIZE(args[4]); i++) d.ignored[i] = PyTuple_GetItem(args[4], i);
    const bool collects = PyGC_Disable();
    bool ok = d.tensors && d.places && put_member(&d, args[0], 0);
    if (collects) PyGC_Enable();
    for (Py_ssize_t i = 0; ok && i < PyList_Size(d.tensors); i++)
        ok = put_tensor(&d, PyList_GetItem(d.tensors, i));

    PyObject *result = NULL;
    if (ok) {
        const Py_ssize_t bytes = (Py_ssize_t)(d.count * sizeof *d.words);
        result =
            Py_BuildValue("NN", PyBytes_FromStringAndSize((char *)d.words, bytes), PyList_AsTuple(d.tensors));
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear(); /* such as that of a tensor with no data */
        result = Py_NewRef(Py_None);
    }
    PyMem_Free(d.words);
    Py_XDECREF(d.tensors);
    Py_XDECREF(d.places);
    return result;
}
