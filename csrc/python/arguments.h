/* Python values into an argument struct, by the names in its table. All functions need the GIL; those that
 * return false have set an exception.
 *
 * A struct is a dict or a NamedTuple, and an array of them a list or a tuple. Whatever is left out or None is
 * zero. */
#ifndef FUSEDLM_ARGUMENTS_H
#define FUSEDLM_ARGUMENTS_H

#include <Python.h>

#include "ops/parameters.h"

/* Takes the values that are neither numbers nor structs. It is the first member of its user's state. */
typedef struct taker {
    bool (*take)(struct taker *self, const fl_parameter *parameter, PyObject *value, void *member);
} taker;

bool take_value(taker *t, const fl_parameter *parameter, PyObject *value, void *base);
bool take_struct(taker *t, const char *owner, const fl_parameter *table, PyObject *members, void *base);

/* The search starts after `previous`, which may be NULL, since callers tend to keep the table's order. */
const fl_parameter *find_parameter(const fl_parameter *table, const fl_parameter *previous, const char *name);

/* Raises the exception for a failed status, and returns NULL. What the arguments caused is an Unsupported. */
PyObject *raise_status(fl_status status, const char *message);
extern PyObject *unsupported_value, *unsupported_type; /* those exceptions, after arguments_init */
bool arguments_init(void);

#endif
