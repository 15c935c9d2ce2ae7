/* A JSON member of an archive.
 *
 * Most of a program's text is descriptions of tensors and nodes' metadata, which repeat from layer
 * to layer. Jansson parses each distinct one once, and only if it is asked for. It parses the nodes
 * one at a time, so that the same few pages serve them all. */
#ifndef TW_IMPORT_PT2_DOCUMENT_H
#define TW_IMPORT_PT2_DOCUMENT_H

#include <jansson.h>
#include <string.h>

#include "base/arena.h"

enum { TW_MAX_JSON_NESTING = 64 };

typedef struct tw_shared_part {
    const char *text;
    size_t length;
    int number;
    json_t *json;
    /* For the reader to keep what it has made of it. */
    const struct tw_type *type;
    const char *source;
} tw_shared_part;

/* Zero-initialised, it is an absent member. */
typedef struct tw_document {
    const char *name;
    char *text; /* from malloc, and the document's own */
    size_t length;
    json_t *root;
    TW_VECTOR(tw_shared_part *) parts;
} tw_document;

/* Sets `root` from `text`, within a tw_arena_try of `arena`. The arena must outlive the document.
 */
bool tw_document_parse(tw_document *document, tw_arena *arena, tw_error *error);
void tw_document_free(tw_document *document);

/* The description of a tensor, or the metadata, that stands at `place` in the tree. Its `json` is
 * NULL if there is none, or it is malformed. */
tw_shared_part *tw_document_part(tw_document *document, tw_arena *arena, json_t *place);

/* The same for a node, which can be taken only once, and is then given back. */
tw_shared_part *tw_document_take(tw_document *document, tw_arena *arena, json_t *place);
void tw_document_give_back(tw_shared_part *part);

/* Like Jansson's own accessors, these take NULL and values of other types. */
static inline const char *tw_json_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* PyTorch writes a union as an object of one member. Gives its key, or "". */
static inline const char *tw_json_union(json_t *object, json_t **value) {
    const char *key;
    json_t *member;
    json_object_foreach(object, key, member) return *value = member, key;
    return *value = NULL, "";
}

#endif
