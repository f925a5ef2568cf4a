/* A decoder as a Python object, which keeps alive the tensors that the decoder points into. All functions
 * need the GIL. */
#ifndef FUSEDLM_HANDLE_H
#define FUSEDLM_HANDLE_H

#include <Python.h>

#include "fusedlm.h"

typedef struct {
    fl_decoder *decoder;
    PyObject *kept; /* a list */
    bool busy;      /* in a call, which may have released the GIL */
} handle;

PyObject *handle_new(PyObject *module, PyObject *args);

/* Marks it busy, for the caller to undo. NULL with an exception if `object` is no handle, or is busy. */
handle *handle_claim(PyObject *object, const char *name);

#endif
