/* A half whose parameters have been read and checked once, so that a call brings only its tensors.
 *
 *     bind_half(dict) -> (binding, saved bytes for each row, fixed saved bytes, columns of the state,
 *                         bytes of kept casts)
 *
 * The dict has fl_half's members, and its "core" has that core's, with its name as "kind". In place of a
 * tensor stands [its place among a call's tensors, its fl_dtype, its sizes...], or just [its place] if only a
 * call can tell those. A binding holds no tensor, so layers that are alike can share one.
 *
 * An fl_halves argument is a pair: a tuple of bindings, and the tuple of their tensors. */
#ifndef FUSEDLM_BINDING_H
#define FUSEDLM_BINDING_H

#include "python/arguments.h"

PyObject *bind_half(PyObject *module, PyObject *dict);

PyObject *core_counts(PyObject *module, PyObject *args);

/* Gives each tensor to the taker. */
bool take_halves(taker *t, const fl_parameter *parameter, PyObject *pair, fl_halves *halves);

#endif
