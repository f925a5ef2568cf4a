/* NumPy arrays through NumPy's C API, which is loaded only once the program has imported NumPy itself. */
#include "python/intake.h"

#include "python/arguments.h"

#define NPY_TARGET_VERSION NPY_1_24_API_VERSION /* the oldest that pyproject.toml allows */
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

static int dl_code_of(PyArrayObject *array) {
    if (PyArray_ISFLOAT(array)) return DL_FLOAT;
    if (PyArray_ISSIGNED(array)) return DL_INT;
    if (PyArray_ISUNSIGNED(array)) return DL_UINT;
    return PyArray_ISBOOL(array) ? DL_BOOL : -1;
}

int intake_take_numpy(PyObject *object, const char *name, fl_tensor *view) {
    if (!PyArray_API) {
        if (!PyDict_GetItemString(PyImport_GetModuleDict(), "numpy")) return 0;
        if (_import_array() < 0) return -1;
    }
    if (!PyArray_Check(object)) return 0;
    PyArrayObject *array = (PyArrayObject *)object;

    const int code = dl_code_of(array), item_bytes = (int)PyArray_ITEMSIZE(array);
    if (code < 0 || PyArray_ISBYTESWAPPED(array)) {
        PyErr_Format(unsupported_type, "%s has %R, but must hold real numbers in this machine's byte order",
                     name, (PyObject *)PyArray_DESCR(array));
        return -1;
    }
    if (!intake_set_ndim(name, PyArray_NDIM(array), view) ||
        !intake_set_dtype(name, code, 8 * item_bytes, view))
        return -1;

    view->data = PyArray_DATA(array);
    view->device = (fl_device){FL_CPU, 0};
    view->read_only = !PyArray_ISWRITEABLE(array);
    for (int i = 0; i < view->ndim; i++) {
        view->shape[i] = PyArray_DIM(array, i);
        view->stride[i] = PyArray_STRIDE(array, i) / item_bytes;
        if (view->shape[i] > 1 && PyArray_STRIDE(array, i) % item_bytes) {
            PyErr_Format(unsupported_value,
                         "%s has a stride of %zd bytes, but strides must be whole elements", name,
                         (Py_ssize_t)PyArray_STRIDE(array, i));
            return -1;
        }
    }
    return 1;
}
