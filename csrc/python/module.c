/* fusedlm._C: the operations, and what this build and machine offer. */
#include "python/binding.h"
#include "python/call.h"
#include "python/describe.h"
#include "python/handle.h"
#include "python/intake.h"
#include "python/unchanged.h"

#include <stdlib.h>
#include <string.h>

static PyObject *cpu_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && fl_cpu_isa_available(i); i++) {
        PyObject *name = PyUnicode_FromString(fl_cpu_isa_available(i));
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *cpu_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_FromString(fl_cpu_isa());
}

static PyObject *set_cpu_isa(PyObject *module, PyObject *arg) {
    const char *name;
    if (!PyArg_Parse(arg, "s", &name)) return NULL;
    if (fl_set_cpu_isa(name)) Py_RETURN_NONE;
    PyObject *available = cpu_isas(module, NULL);
    if (available)
        PyErr_Format(PyExc_ValueError, "the instruction set is %R, but this CPU runs %R", arg, available);
    Py_XDECREF(available);
    return NULL;
}

static PyObject *cuda_obstacle(PyObject *Py_UNUSED(module), PyObject *arg) {
    int index;
    if (!PyArg_Parse(arg, "i", &index)) return NULL;
    fl_context context = {0};
    if (fl_cuda_probe(&context, index) == FL_OK) Py_RETURN_NONE;
    return PyUnicode_FromString(context.error);
}

static PyObject *delta_rule_slowness(PyObject *Py_UNUSED(module), PyObject *args) {
    long long key_dim, value_dim;
    if (!PyArg_ParseTuple(args, "LL", &key_dim, &value_dim)) return NULL;
    return Py_BuildValue("z", fl_delta_rule_slowness(key_dim, value_dim));
}

static PyObject *set_cuda_shared_memory_cap(PyObject *Py_UNUSED(module), PyObject *arg) {
    int bytes;
    if (!PyArg_Parse(arg, "i", &bytes)) return NULL;
    fl_set_cuda_shared_memory_cap(bytes);
    Py_RETURN_NONE;
}

/* Returns the name of the previous family. `source` is what to call the name if it is wrong. */
static const char *set_family(const char *name, const char *source) {
    static const char *const names[] = {[FL_FASTEST_KERNELS] = "fastest",
                                        [FL_PORTABLE_KERNELS] = "portable",
                                        [FL_HOPPER_KERNELS] = "hopper",
                                        [FL_DECODE_KERNELS] = "decode"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(name, names[i]) == 0) return names[fl_set_cuda_kernel_family((fl_kernel_family)i)];
    PyErr_Format(PyExc_ValueError, "%s is '%s', but must be 'fastest', 'portable', 'hopper' or 'decode'",
                 source, name);
    return NULL;
}

static PyObject *set_cuda_kernel_family(PyObject *Py_UNUSED(module), PyObject *arg) {
    const char *name, *previous = PyArg_Parse(arg, "s", &name) ? set_family(name, "the family") : NULL;
    return previous ? PyUnicode_FromString(previous) : NULL;
}

static PyMethodDef functions[] = {
    {"cpu_isas", cpu_isas, METH_NOARGS, "The instruction sets that this CPU runs, best first."},
    {"cpu_isa", cpu_isa, METH_NOARGS, "The instruction set in use."},
    {"set_cpu_isa", set_cpu_isa, METH_O, "Use one of cpu_isas() from now on."},
    {"cuda_obstacle", cuda_obstacle, METH_O, "Why the kernels cannot run on this GPU, or None if they can."},
    {"delta_rule_slowness", delta_rule_slowness, METH_VARARGS,
     "Why a GPU would take this key_dim and value_dim token by token, or None."},
    {"set_cuda_shared_memory_cap", set_cuda_shared_memory_cap, METH_O,
     "Choose tiles as if a block had at most this many bytes of shared memory; 0 lifts the cap."},
    {"set_cuda_kernel_family", set_cuda_kernel_family, METH_O,
     "Prefer the 'fastest', 'portable', 'hopper' or 'decode' kernels. Returns the previous choice."},
    {"bind_half", bind_half, METH_O, "See binding.h."},
    {"core_counts", core_counts, METH_NOARGS, "How many forward and backward passes each core has run."},
    {"new_decoder", handle_new, METH_NOARGS, "A decoder for decoder_begin."},
    {"describe", (PyCFunction)(void (*)(void))describe, METH_FASTCALL, "See describe.h."},
    {"unchanged", (PyCFunction)(void (*)(void))unchanged, METH_FASTCALL, "See unchanged.h."},
    {0},
};

/* sm_90a stands for Hopper's own kernels. sm_90 alone is the portable ones, compiled for Hopper. */
static bool add_architectures(PyObject *module) {
#ifdef FL_HOPPER
    PyObject *names = PyUnicode_FromFormat("%s sm_90a", fl_cuda_architectures());
#else
    PyObject *names = PyUnicode_FromString(fl_cuda_architectures());
#endif
    const bool ok = PyModule_AddObjectRef(module, "CUDA_ARCHITECTURES", names) == 0;
    Py_XDECREF(names);
    return ok;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fusedlm._C",
    .m_doc = "The kernels of fusedlm, on tensors taken through DLPack or NumPy's C API.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__C(void) {
    const char *family = getenv("FUSEDLM_KERNELS");
    if (family && *family && !set_family(family, "FUSEDLM_KERNELS")) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && intake_init() && describe_init() && unchanged_init() && add_operations(module) &&
        add_architectures(module) &&
        PyModule_AddIntConstant(module, "LOGITS_ALIGNMENT", FL_LOGITS_ALIGNMENT) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
