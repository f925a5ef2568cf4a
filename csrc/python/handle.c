#include "python/handle.h"

static const char capsule_name[] = "fusedlm.decoder";

static void free_handle(handle *h) {
    fl_free_decoder(h->decoder);
    Py_XDECREF(h->kept);
    PyMem_Free(h);
}

static void destroy(PyObject *capsule) { free_handle(PyCapsule_GetPointer(capsule, capsule_name)); }

PyObject *handle_new(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    handle *h = PyMem_Malloc(sizeof *h);
    if (!h) return PyErr_NoMemory();
    *h = (handle){fl_new_decoder(), PyList_New(0), false};
    PyObject *capsule = h->decoder && h->kept ? PyCapsule_New(h, capsule_name, destroy) : PyErr_NoMemory();
    if (!capsule) free_handle(h);
    return capsule;
}

handle *handle_claim(PyObject *object, const char *name) {
    if (!PyCapsule_IsValid(object, capsule_name)) {
        PyErr_Format(PyExc_TypeError, "%s is %R, but must come from new_decoder()", name, object);
        return NULL;
    }
    handle *h = PyCapsule_GetPointer(object, capsule_name);
    if (h->busy) {
        PyErr_Format(PyExc_RuntimeError, "%s is in use by another call", name);
        return NULL;
    }
    h->busy = true;
    return h;
}
