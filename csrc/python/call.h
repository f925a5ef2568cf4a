/* The C operations as Python functions. */
#ifndef FUSEDLM_CALL_H
#define FUSEDLM_CALL_H

#include <Python.h>
#include <stdbool.h>

/* Adds a function for each operation, call_counts() and parameters() to the module. */
bool add_operations(PyObject *module);

#endif
