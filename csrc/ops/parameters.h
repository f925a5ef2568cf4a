/* Tables that name the members of an argument struct, so that a binding can fill one by name.
 *
 * Define FL_ARGS as the struct, and list its members with the macros below. */
#ifndef FUSEDLM_PARAMETERS_H
#define FUSEDLM_PARAMETERS_H

#include "fusedlm.h"

typedef enum {
    FL_TENSOR_PARAMETER,
    FL_FLOAT_PARAMETER,
    FL_INT_PARAMETER,
    FL_BOOL_PARAMETER,
    FL_DECODER_PARAMETER,
    FL_STRUCT_PARAMETER,
    FL_CORE_PARAMETER,
    FL_HALVES_PARAMETER,
} fl_parameter_kind;

typedef enum { FL_READ = 1, FL_WRITTEN = 2 } fl_access;

typedef struct fl_parameter {
    const char *name; /* NULL ends a table */
    fl_parameter_kind kind;
    size_t offset;
    unsigned access;                    /* of a tensor, or of all those in a struct */
    const struct fl_parameter *members; /* of a struct */
    int count;                          /* of structs in an array; 0 for a lone one */
    size_t stride;
} fl_parameter;

#define FL_MEMBER_(member) (((FL_ARGS *)0)->member)
#define FL_KIND_(member)                                                                                     \
    _Generic(FL_MEMBER_(member),                                                                             \
        const fl_tensor *: FL_TENSOR_PARAMETER,                                                              \
        fl_decoder *: FL_DECODER_PARAMETER,                                                                  \
        fl_core_parameters: FL_CORE_PARAMETER,                                                               \
        fl_halves: FL_HALVES_PARAMETER,                                                                      \
        float: FL_FLOAT_PARAMETER,                                                                           \
        int64_t: FL_INT_PARAMETER,                                                                           \
        bool: FL_BOOL_PARAMETER)

#define FL_NAMED(name, member, access)                                                                       \
    {#name, FL_KIND_(member), offsetof(FL_ARGS, member), access, NULL, 0, 0}
#define FL_IN(name) FL_NAMED(name, name, FL_READ)
#define FL_OUT(name) FL_NAMED(name, name, FL_WRITTEN)
#define FL_IN_OUT(name) FL_NAMED(name, name, FL_READ | FL_WRITTEN)

/* A member of a nested struct, under its own name. */
#define FL_IN_AT(group, name) FL_NAMED(name, group.name, FL_READ)
#define FL_OUT_AT(group, name) FL_NAMED(name, group.name, FL_WRITTEN)

/* A struct whose members have a table of their own, and an array of such. */
#define FL_STRUCT(name, table) {#name, FL_STRUCT_PARAMETER, offsetof(FL_ARGS, name), FL_READ, table, 0, 0}
#define FL_STRUCTS(name, table)                                                                              \
    {#name,                                                                                                  \
     FL_STRUCT_PARAMETER,                                                                                    \
     offsetof(FL_ARGS, name),                                                                                \
     FL_READ,                                                                                                \
     table,                                                                                                  \
     sizeof FL_MEMBER_(name) / sizeof *FL_MEMBER_(name),                                                     \
     sizeof *FL_MEMBER_(name)}

#define FL_TABLE(...) {__VA_ARGS__, {0}}

/* ---- Operations ---- */

#define FL_MAX_ARGS_BYTES 9216

typedef struct fl_operation {
    const char *name;
    fl_status (*run)(fl_context *, const void *args);
    size_t args_bytes;
    const fl_parameter *parameters;
    struct fl_operation *next;
} fl_operation;

/* The first of all operations. Each adds itself as the library loads. */
extern fl_operation *fl_operations;

/* Offers fl_NAME, whose arguments are an FL_ARGS. */
#define FL_OPERATION(name, ...)                                                                              \
    _Static_assert(sizeof(FL_ARGS) <= FL_MAX_ARGS_BYTES, "raise FL_MAX_ARGS_BYTES");                         \
    static fl_status run_##name(fl_context *context, const void *args) {                                     \
        return fl_##name(context, (const FL_ARGS *)args);                                                    \
    }                                                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                              \
        static const fl_parameter parameters[] = FL_TABLE(__VA_ARGS__);                                      \
        static fl_operation operation = {#name, run_##name, sizeof(FL_ARGS), parameters, NULL};              \
        operation.next = fl_operations, fl_operations = &operation;                                          \
    }

#endif
