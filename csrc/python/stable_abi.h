/* Python.h as Python 3.10 needs it, whichever release's headers build the extension. setup.py includes this
 * ahead of every file in this directory. */
#ifndef FUSEDLM_STABLE_ABI_H
#define FUSEDLM_STABLE_ABI_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* These objects are immortal from 3.12 on, so newer headers return them without the reference that 3.10 and
 * 3.11 will drop. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#endif
