#include "python/arguments.h"

#include <string.h>

PyObject *unsupported_value, *unsupported_type;

static PyObject *fields_name;

bool arguments_init(void) {
    if (!(fields_name = PyUnicode_InternFromString("_fields"))) return false;
    PyObject *home = PyImport_ImportModule("fusedlm._fallback");
    if (home && (unsupported_value = PyObject_GetAttrString(home, "UnsupportedValueError")))
        unsupported_type = PyObject_GetAttrString(home, "UnsupportedTypeError");
    Py_XDECREF(home);
    return unsupported_type != NULL;
}

PyObject *raise_status(fl_status status, const char *message) {
    PyErr_SetString(status == FL_ERROR_TYPE      ? unsupported_type
                    : status == FL_ERROR_INDEX   ? PyExc_IndexError
                    : status == FL_ERROR_BACKEND ? PyExc_RuntimeError
                                                 : unsupported_value,
                    message);
    return NULL;
}

const fl_parameter *find_parameter(const fl_parameter *table, const fl_parameter *previous,
                                   const char *name) {
    for (const fl_parameter *p = previous ? previous + 1 : table; p->name; p++)
        if (strcmp(p->name, name) == 0) return p;
    return previous ? find_parameter(table, NULL, name) : NULL;
}

static bool take_member(taker *t, const char *owner, const fl_parameter *table, const fl_parameter **latest,
                        PyObject *key, PyObject *value, void *base) {
    const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
    if (!name) return false;
    *latest = find_parameter(table, *latest, name);
    return *latest ? take_value(t, *latest, value, base)
                   : !!PyErr_Format(PyExc_TypeError, "%s has no member %R", owner, key);
}

bool take_struct(taker *t, const char *owner, const fl_parameter *table, PyObject *members, void *base) {
    const fl_parameter *latest = NULL;
    bool ok = true;
    if (PyDict_Check(members)) {
        PyObject *key, *value;
        for (Py_ssize_t place = 0; ok && PyDict_Next(members, &place, &key, &value);)
            ok = take_member(t, owner, table, &latest, key, value, base);
    } else if (members != Py_None) {
        PyObject *names = PyTuple_Check(members) ? PyObject_GetAttr(members, fields_name) : NULL;
        ok = names && PyTuple_Check(names) && Py_SIZE(names) == Py_SIZE(members);
        if (!ok) PyErr_Clear(), PyErr_Format(PyExc_TypeError, "%s must be a dict or a NamedTuple", owner);
        for (Py_ssize_t i = 0; ok && i < Py_SIZE(members); i++)
            ok = take_member(t, owner, table, &latest, PyTuple_GetItem(names, i), PyTuple_GetItem(members, i),
                             base);
        Py_XDECREF(names);
    }
    return ok;
}

static bool take_array(taker *t, const fl_parameter *p, PyObject *items, char *first) {
    const bool is_list = PyList_Check(items);
    if (!(is_list || PyTuple_Check(items)) || Py_SIZE(items) > p->count)
        return PyErr_Format(PyExc_TypeError, "%s must be a list of at most %d dicts", p->name, p->count);
    for (Py_ssize_t i = 0; i < Py_SIZE(items); i++) {
        PyObject *item = (is_list ? PyList_GetItem : PyTuple_GetItem)(items, i);
        if (!take_struct(t, p->name, p->members, item, first + i * p->stride)) return false;
    }
    return true;
}

bool take_value(taker *t, const fl_parameter *p, PyObject *value, void *base) {
    if (value == Py_None) return true;
    void *member = (char *)base + p->offset;
    const char *needed;
    switch (p->kind) {
    case FL_FLOAT_PARAMETER: *(float *)member = (float)PyFloat_AsDouble(value), needed = "a number"; break;
    case FL_INT_PARAMETER: *(int64_t *)member = PyLong_AsLongLong(value), needed = "a 64-bit integer"; break;
    case FL_BOOL_PARAMETER: *(bool *)member = PyObject_IsTrue(value) > 0, needed = "a bool"; break;
    case FL_STRUCT_PARAMETER:
        return p->count ? take_array(t, p, value, member)
                        : take_struct(t, p->name, p->members, value, member);
    default: return t->take(t, p, value, member);
    }
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    return PyErr_Format(unsupported_type, "%s is %R, but must be %s", p->name, value, needed);
}
