/* What the parts of the reader share. The first failure sticks, and the functions then return
 * harmless placeholders, so their callers check once for each node. */
#ifndef TW_IMPORT_PT2_READER_H
#define TW_IMPORT_PT2_READER_H

#include "import/model.h"
#include "import/pt2/aliases.h"
#include "import/pt2/archive.h"
#include "import/pt2/document.h"

typedef struct tw_expression_names {
    tw_sizes *sizes;
    void *context;
    /* Either may fail. `path` leads from the call's arguments to an input, with "_" between its
     * steps; the axis is -1 if that input is itself an integer. */
    bool (*symbol)(void *context, const char *name, tw_size *size);
    bool (*input_size)(void *context, const char *path, int64_t axis, tw_size *size);
} tw_expression_names;

/* False if the text is malformed, uses a name that is unknown, or needs floats. */
bool tw_read_expression(const tw_expression_names *names, const char *text, tw_size *size);

/* 1 where a <= b, or where a == b, and 0 elsewhere. */
tw_size tw_size_at_most(tw_sizes *sizes, tw_size a, tw_size b);
tw_size tw_size_same(tw_sizes *sizes, tw_size a, tw_size b);

enum { TW_PT2_PROGRAM, TW_PT2_WEIGHTS, TW_PT2_CONSTANTS, TW_PT2_METADATA, TW_PT2_DOCUMENTS };

/* Where a weight, a buffer or a constant lies. */
typedef struct tw_payload {
    tw_member *member;
    tw_tensor tensor; /* without data */
    int64_t offset;   /* in elements */
} tw_payload;

/* A graph of the archive, and what its names stand for. */
typedef struct tw_scope {
    json_t *graph;
    tw_table aliases;
} tw_scope;

/* An input of the model's graph. */
typedef struct tw_entrance {
    tw_alias *alias;
    const tw_payload *payload; /* NULL for the caller's inputs */
} tw_entrance;

typedef struct tw_reader {
    tw_model *model;
    tw_error *error;
    tw_document documents[TW_PT2_DOCUMENTS];
    tw_arena scratch; /* for all that the model does not keep */
    tw_builder builder;
    tw_scope top;
    tw_table symbols;  /* to a tw_size */
    tw_table payloads; /* by their dotted names */
    TW_VECTOR(tw_member *) members;
    TW_VECTOR(tw_entrance) entrances;
    TW_VECTOR(int64_t) traced_sizes; /* of each of the graph's symbols, or -1 */
    bool is_kept_to_traced_sizes;
    const char *unknown_symbol; /* the last that an expression asked for in vain */
    const tw_size *assumed;     /* what such a symbol then stands for; NULL fails */
} tw_reader;

/* Runs one of the steps below, which allocate. They come in this order. */
bool tw_reader_try(tw_reader *r, bool (*step)(tw_reader *r));
bool tw_read_payloads(tw_reader *r);
bool tw_read_program(tw_reader *r);
bool tw_place_weights(tw_reader *r);

/* Frees all but the model. */
void tw_reader_free(tw_reader *r);

/* Values */

#define tw_malformed(r, ...) tw_fail((r)->error, TW_ERROR_INPUT, __VA_ARGS__)
#define tw_unsupported(r, ...) tw_fail((r)->error, TW_ERROR_UNSUPPORTED, __VA_ARGS__)

/* A copy that the model keeps, and one that is also a name in IR text. */
const char *tw_keep_text(tw_reader *r, const char *text);
const char *tw_keep_name(tw_reader *r, const char *text);

bool tw_try_expression(tw_reader *r, const char *text, tw_size *size);
tw_size tw_read_size(tw_reader *r, json_t *sym_int);
bool tw_read_dtype(json_t *code, tw_dtype *dtype);

/* The description of a tensor of that graph, and its type. */
tw_shared_part *tw_describe(tw_reader *r, const tw_scope *scope, const char *name);
const tw_type *tw_read_type(tw_reader *r, const tw_scope *scope, const char *name);

tw_alias **tw_alias_slot(tw_reader *r, tw_scope *scope, const char *name);

/* The name in an argument that is a tensor or a symbolic float, which the graph has as a tensor.
 * Else NULL. */
const char *tw_tensor_name(json_t *argument);
tw_alias *tw_find_alias(tw_reader *r, tw_scope *scope, const char *name);
tw_arg tw_read_argument(tw_reader *r, tw_scope *scope, json_t *argument);

/* Guards */

/* The format says in words what must hold. */
void tw_add_guard(tw_reader *r, tw_size holds, const char *format, ...) TW_PRINTF(3);

/* A guard that cannot be read limits the graph to the sizes that it was traced with. */
void tw_read_guard(tw_reader *r, const char *text);

/* The rest */

void tw_read_inputs(tw_reader *r, json_t *specs);
void tw_read_nodes(tw_reader *r, tw_scope *scope);
void tw_read_outputs(tw_reader *r, json_t *module);

#endif
