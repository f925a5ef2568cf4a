/* describe(root, module_type, tensor_types, record_types, ignored, kept=None) -> (bytes, tensors), or None if
 * there is no description.
 *
 * Tells in one call whether anything in a tree of modules has changed. It descends through dicts, lists,
 * tuples and the attributes of modules, less those named by the interned strings in `ignored`. A tensor,
 * whose type is exactly one of `tensor_types`, is described by its device, dtype, shape and flags, and is
 * listed once. An object whose type is exactly one of `record_types` has its attributes described too, less
 * any module among them. Any other object is described by its address, so equal descriptions mean the same
 * objects only while those live: they are appended to the list `kept`. That holds no module or tensor of the
 * tree. */
#ifndef FUSEDLM_DESCRIBE_H
#define FUSEDLM_DESCRIBE_H

#include <Python.h>

#include <stdbool.h>

bool describe_init(void);
PyObject *describe(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
