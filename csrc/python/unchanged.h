/* unchanged(bindings, module=None, parts=()) -> bool
 *
 * Checks in one call what a verdict on a module rests on. True means that all of it is as it was. False means
 * that something may not be, or that looking raised: fusedlm/_hf/recognise/evidence.py then finds out what.
 *
 * A binding is (owner, name, value), and holds if getattr(owner, name, None) is value.
 *
 * A part is (path, kind, settings, options, entries), where `path` names children from `module` down. The
 * module there must be exactly a `kind`, unless that is None. Each (name, value) in `settings` must equal its
 * member of that name, or None for none, and have that type. If there are any `options`, its config's
 * __dict__ must equal `entries`, and not be empty. */
#ifndef FUSEDLM_UNCHANGED_H
#define FUSEDLM_UNCHANGED_H

#include <Python.h>

#include <stdbool.h>

bool unchanged_init(void);
PyObject *unchanged(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
