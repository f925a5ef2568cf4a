#include "python/unchanged.h"

enum { MODULES, PARAMETERS, BUFFERS, CONFIG, NAMES };
static PyObject *names[NAMES];

bool unchanged_init(void) {
    static const char *const texts[NAMES] = {"_modules", "_parameters", "_buffers", "config"};
    for (int i = 0; i < NAMES; i++)
        if (!names[i] && !(names[i] = PyUnicode_InternFromString(texts[i]))) return false;
    return true;
}

/* The items are borrowed. False unless it is a tuple of `count`. */
static bool unpack(PyObject *tuple, PyObject **items, Py_ssize_t count) {
    if (!PyTuple_Check(tuple) || Py_SIZE(tuple) != count) return false;
    for (Py_ssize_t i = 0; i < count; i++) items[i] = PyTuple_GetItem(tuple, i);
    return true;
}

/* Whether `tuple` is one, and `holds` of each item. */
static bool all(bool (*holds)(PyObject *item, PyObject *subject), PyObject *tuple, PyObject *subject) {
    bool ok = PyTuple_Check(tuple);
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(tuple); i++) ok = holds(PyTuple_GetItem(tuple, i), subject);
    return ok;
}

static bool binding_holds(PyObject *binding, PyObject *Py_UNUSED(subject)) {
    PyObject *items[3];
    if (!unpack(binding, items, 3)) return false;
    /* Most are globals, which are twice as quick to find without getattr. */
    if (Py_TYPE(items[0]) == &PyModule_Type &&
        PyDict_GetItemWithError(PyModule_GetDict(items[0]), items[1]) == items[2])
        return true;
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(items[0], items[1]);
    if (!value && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        return items[2] == Py_None;
    }
    const bool same = value == items[2];
    Py_XDECREF(value);
    return same;
}

/* Borrowed, and NULL if there is none, or if `dict` is no dict. */
static PyObject *entry(PyObject *dict, PyObject *name) {
    return dict && PyUnicode_CheckExact(name) ? PyDict_GetItem(dict, name) : NULL;
}

/* `state` is a module's __dict__. */
static bool setting_holds(PyObject *setting, PyObject *state) {
    PyObject *items[2];
    if (!unpack(setting, items, 2)) return false;
    PyObject *value = entry(state, items[0]), *noted = items[1];
    for (int table = MODULES; !value && table <= BUFFERS; table++) {
        PyObject *members = entry(state, names[table]);
        if (!members || !PyDict_Check(members)) return false;
        value = entry(members, items[0]);
    }
    if (!value) return noted == Py_None;
    Py_INCREF(value); /* comparing may run code that drops it */
    const bool same = Py_TYPE(value) == Py_TYPE(noted) && PyObject_RichCompareBool(value, noted, Py_EQ) == 1;
    Py_DECREF(value);
    return same;
}

static bool config_holds(PyObject *entries, PyObject *state) {
    PyObject *config = entry(state, names[CONFIG]);
    PyObject *present = config ? PyObject_GenericGetDict(config, NULL) : NULL;
    const bool same =
        present && PyDict_Size(present) > 0 && PyObject_RichCompareBool(present, entries, Py_EQ) == 1;
    Py_XDECREF(present);
    return same;
}

static bool part_holds(PyObject *part, PyObject *module) {
    enum { PATH, KIND, SETTINGS, OPTIONS, ENTRIES, ITEMS };
    PyObject *items[ITEMS];
    if (!unpack(part, items, ITEMS) || !PyTuple_Check(items[PATH]) || !PyTuple_Check(items[OPTIONS]))
        return false;
    PyObject *state = PyObject_GenericGetDict(module, NULL), *kind = (PyObject *)Py_TYPE(module);
    for (Py_ssize_t i = 0; state && i < Py_SIZE(items[PATH]); i++) {
        PyObject *child = entry(entry(state, names[MODULES]), PyTuple_GetItem(items[PATH], i));
        PyObject *inner = child ? PyObject_GenericGetDict(child, NULL) : NULL;
        kind = inner ? (PyObject *)Py_TYPE(child) : NULL;
        Py_DECREF(state);
        state = inner;
    }
    const bool ok = state && (items[KIND] == Py_None || items[KIND] == kind) &&
                    all(setting_holds, items[SETTINGS], state) &&
                    (Py_SIZE(items[OPTIONS]) == 0 || config_holds(items[ENTRIES], state));
    Py_XDECREF(state);
    return ok;
}

PyObject *unchanged(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if ((count != 1 && count != 3) || !PyTuple_Check(args[0]) || !PyTuple_Check(args[count - 1]))
        return PyErr_Format(
            PyExc_TypeError,
            "unchanged() takes a tuple of bindings, and perhaps a module and a tuple of parts");
    const bool ok = all(binding_holds, args[0], NULL) && (count == 1 || all(part_holds, args[2], args[1]));
    if (!ok && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear();
    }
    return PyBool_FromLong(ok);
}
