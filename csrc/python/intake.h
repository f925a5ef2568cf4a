/* Python objects as fl_tensor views, without a copy. All functions need the GIL; those that return false have
 * set an exception. */
#ifndef FUSEDLM_INTAKE_H
#define FUSEDLM_INTAKE_H

#include <Python.h>

#include "fusedlm.h"
#include "python/dlpack.h"

typedef struct {
    fl_tensor view;
    const dl_exchange_api *api; /* the table that it came through, if any */
    PyObject *capsule;          /* what __dlpack__ returned, if it was called: it keeps the memory alive */
} intake_tensor;

bool intake_init(void);

/* The view is valid while `object` lives and until intake_release, which is due after a failure too. */
bool intake_take(PyObject *object, const char *name, intake_tensor *out);
void intake_release(intake_tensor *tensor);

/* The producer's current stream on the tensor's device. Leaves *stream alone if it cannot tell. */
bool intake_current_stream(const intake_tensor *tensor, void **stream);

/* For numpy.c and intake.c: 1 if taken, 0 if `object` is no NumPy array, -1 on an error. */
int intake_take_numpy(PyObject *object, const char *name, fl_tensor *view);
bool intake_set_ndim(const char *name, int ndim, fl_tensor *view);
bool intake_set_dtype(const char *name, int dl_code, int bits, fl_tensor *view);

#endif
