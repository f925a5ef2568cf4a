#include "python/intake.h"

#include "python/arguments.h"

static PyObject *exchange_api_name, *storage_offset_name;

bool intake_init(void) {
    if (!exchange_api_name) exchange_api_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    if (!storage_offset_name) storage_offset_name = PyUnicode_InternFromString("storage_offset");
    return exchange_api_name && storage_offset_name;
}

bool intake_set_ndim(const char *name, int ndim, fl_tensor *view) {
    view->ndim = ndim;
    if (ndim >= 0 && ndim <= FL_MAX_DIMS) return true;
    PyErr_Format(unsupported_value, "%s has %d dimensions, but may have at most %d", name, ndim, FL_MAX_DIMS);
    return false;
}

bool intake_set_dtype(const char *name, int dl_code, int bits, fl_tensor *view) {
    static const int codes[] = {
        [FL_FLOAT32] = DL_FLOAT,
        [FL_BFLOAT16] = DL_BFLOAT,
        [FL_FLOAT16] = DL_FLOAT,
        [FL_INT32] = DL_INT,
        [FL_INT64] = DL_INT,
        [FL_BOOL] = DL_BOOL,
        [FL_UINT8] = DL_UINT,
        [FL_INT8] = DL_INT,
        [FL_FLOAT8_E4M3] = DL_FLOAT8_E4M3FN,
        [FL_FLOAT8_E8M0] = DL_FLOAT8_E8M0FNU,
    };
    for (view->dtype = 0; view->dtype < sizeof codes / sizeof *codes; view->dtype++)
        if (codes[view->dtype] == dl_code && (int)fl_dtype_bytes(view->dtype) * 8 == bits) return true;

    static const char *const families[] = {"int", "uint", "float", "opaque", "bfloat", "complex", "bool"};
    PyErr_Format(
        unsupported_type,
        "%s has dtype %s%d, but values must be float32, bfloat16 or float16, and indices int32 or int64",
        name, dl_code <= DL_BOOL ? families[dl_code] : "float", bits);
    return false;
}

/* Copies sizes and strides: the producer's arrays may change once the GIL is released. */
static bool view_of(const dl_tensor *t, const char *name, fl_tensor *view) {
    switch (t->device.device_type) {
    case DL_CPU:
    case DL_CUDA_HOST: view->device = (fl_device){FL_CPU, 0}; break;
    case DL_CUDA:
    case DL_CUDA_MANAGED: view->device = (fl_device){FL_CUDA, t->device.device_id}; break;
    default:
        PyErr_Format(unsupported_value,
                     "%s is on DLPack device type %d, but must be on the CPU or a CUDA device", name,
                     t->device.device_type);
        return false;
    }
    if (t->dtype.lanes != 1 || (t->ndim > 0 && !t->shape)) {
        PyErr_Format(PyExc_ValueError, "%s is a DLPack tensor with vector elements or no shape", name);
        return false;
    }
    if (!intake_set_ndim(name, t->ndim, view) || !intake_set_dtype(name, t->dtype.code, t->dtype.bits, view))
        return false;

    view->data = t->data ? (char *)t->data + t->byte_offset : NULL;
    uint64_t contiguous_stride = 1; /* absurd sizes may wrap here; the operation rejects them */
    for (int i = t->ndim - 1; i >= 0; i--) {
        view->shape[i] = t->shape[i];
        view->stride[i] = t->strides ? t->strides[i] : (int64_t)contiguous_stride;
        contiguous_stride *= (uint64_t)t->shape[i];
    }
    return true;
}

/* Borrows the tensor. The capsule stays unconsumed, so its own destructor still frees it. */
static bool take_capsule(PyObject *capsule, const char *name, fl_tensor *view) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        const dl_managed *managed = PyCapsule_GetPointer(capsule, "dltensor");
        return view_of(&managed->dl_tensor, name, view);
    }
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        PyErr_Format(PyExc_TypeError, "%s is %R, but must be a DLPack capsule that nothing has consumed",
                     name, capsule);
        return false;
    }
    const dl_managed_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->version.major != DL_MAJOR_VERSION) {
        PyErr_Format(PyExc_ValueError, "%s uses DLPack %u.x, but must use %d.x", name, managed->version.major,
                     DL_MAJOR_VERSION);
        return false;
    }
    /* A write to a copy would be lost. */
    view->read_only = managed->flags & (DL_FLAG_READ_ONLY | DL_FLAG_IS_COPIED);
    return view_of(&managed->dl_tensor, name, view);
}

static const dl_exchange_api *look_up_exchange_api(PyObject *object) {
    PyObject *capsule = PyObject_GetAttr((PyObject *)Py_TYPE(object), exchange_api_name);
    const dl_exchange_api *api = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule); /* the table lives as long as the process */
    if (!api) PyErr_Clear();
    while (api && api->header.version.major > DL_MAJOR_VERSION) api = api->header.prev_api;
    return api && api->header.version.major == DL_MAJOR_VERSION ? api : NULL;
}

/* Remembers the first few types that have a table, and keeps them alive. */
static const dl_exchange_api *exchange_api_of(PyObject *object) {
    enum { MAX_TYPES = 4 };
    static PyObject *types[MAX_TYPES];
    static const dl_exchange_api *apis[MAX_TYPES];
    static int count;
    for (int i = 0; i < count; i++)
        if (types[i] == (PyObject *)Py_TYPE(object)) return apis[i];
    const dl_exchange_api *api = look_up_exchange_api(object);
    if (api && count < MAX_TYPES) apis[count] = api, types[count++] = Py_NewRef((PyObject *)Py_TYPE(object));
    return api;
}

/* stream=-1 asks a GPU producer not to synchronise; a CPU producer accepts only None. */
static PyObject *call_dlpack(PyObject *object) {
    int device_type = 0, device_id = 0;
    PyObject *device = PyObject_CallMethod(object, "__dlpack_device__", NULL);
    const bool known = device && PyArg_Parse(device, "(ii)", &device_type, &device_id);
    Py_XDECREF(device);
    if (!known) return NULL;

    PyObject *keywords =
        device_type == DL_CUDA || device_type == DL_CUDA_MANAGED
            ? Py_BuildValue("{s:i,s:(ii)}", "stream", -1, "max_version", DL_MAJOR_VERSION, DL_MINOR_VERSION)
            : Py_BuildValue("{s:(ii)}", "max_version", DL_MAJOR_VERSION, DL_MINOR_VERSION);
    PyObject *no_args = keywords ? PyTuple_New(0) : NULL;
    PyObject *method = no_args ? PyObject_GetAttrString(object, "__dlpack__") : NULL;
    PyObject *capsule = method ? PyObject_Call(method, no_args, keywords) : NULL;
    if (method && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) { /* older than DLPack 1.0 */
        PyErr_Clear();
        if (PyDict_DelItemString(keywords, "max_version") == 0)
            capsule = PyObject_Call(method, no_args, keywords);
    }
    Py_XDECREF(method);
    Py_XDECREF(no_args);
    Py_XDECREF(keywords);
    return capsule;
}

/* Torch exports a view of a freed storage as NULL plus the view's offset. Only a low address can be that. */
static bool clear_if_freed(PyObject *object, fl_tensor *view) {
    const uint64_t address = (uintptr_t)view->data;
    if (address == 0 || address >> 38 || !PyObject_HasAttr(object, storage_offset_name)) return true;
    PyObject *offset = PyObject_CallMethodObjArgs(object, storage_offset_name, NULL);
    if (offset && PyLong_AsUnsignedLongLong(offset) * fl_dtype_bytes(view->dtype) == address)
        view->data = NULL;
    Py_XDECREF(offset);
    return !PyErr_Occurred();
}

bool intake_take(PyObject *object, const char *name, intake_tensor *out) {
    *out = (intake_tensor){.api = exchange_api_of(object)};
    if (out->api && out->api->dltensor_from_py_object_no_sync) {
        dl_tensor borrowed;
        if (out->api->dltensor_from_py_object_no_sync(object, &borrowed) == 0)
            return view_of(&borrowed, name, &out->view) && clear_if_freed(object, &out->view);
        PyErr_Format(unsupported_value,
                     "%s cannot be exported through DLPack: it must be dense and hold data "
                     "(not sparse, not on the meta device)",
                     name);
        return false;
    }
    if (PyCapsule_CheckExact(object)) return take_capsule(object, name, &out->view);

    const int from_numpy = intake_take_numpy(object, name, &out->view);
    if (from_numpy != 0) return from_numpy > 0;

    if (!PyObject_HasAttrString(object, "__dlpack__")) {
        PyErr_Format(PyExc_TypeError,
                     "%s is of type %R, but must be a tensor, a NumPy array or a DLPack capsule", name,
                     (PyObject *)Py_TYPE(object));
        return false;
    }
    out->capsule = call_dlpack(object);
    return out->capsule && take_capsule(out->capsule, name, &out->view);
}

void intake_release(intake_tensor *tensor) {
    if (!tensor->capsule) return;
    /* The producer's deleter may run Python code, which must not see a pending exception. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_CLEAR(tensor->capsule);
    PyErr_Restore(type, value, traceback);
}

bool intake_current_stream(const intake_tensor *tensor, void **stream) {
    if (!tensor->api || !tensor->api->current_work_stream || tensor->view.device.type != FL_CUDA) return true;
    return tensor->api->current_work_stream(DL_CUDA, tensor->view.device.index, stream) == 0;
}
