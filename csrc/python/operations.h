/* The C operations as Python functions, each described by a table of its parameters. */
#ifndef FUSEDLM_OPERATIONS_H
#define FUSEDLM_OPERATIONS_H

#include <Python.h>

#include "fusedlm.h"

#define MAX_PARAMETERS 112
#define MAX_ARGS_BYTES 1024

typedef enum {
    PARAMETER_TENSOR,
    PARAMETER_FLOAT,
    PARAMETER_INT,
    PARAMETER_BOOL,
    PARAMETER_DECODER
} parameter_kind;

typedef struct {
    const char *name; /* NULL ends the list */
    parameter_kind kind;
    size_t offset; /* in the operation's argument struct */
} parameter;

typedef struct {
    const char *name;
    fl_status (*run)(fl_context *, const void *args);
    parameter parameters[MAX_PARAMETERS + 1];
} operation;

extern const operation operations[];
extern const int operation_count;

/* Adds a function for each operation, LayoutError and call_counts() to the module. */
bool add_operations(PyObject *module);

#endif
