#include "import/pt2/document.h"

#include <stdio.h>
#include <stdlib.h>

/* Finding the parts. This only counts brackets: Jansson judges the text. */

static const char *skip_string(const char *at, const char *end) {
    for (at++; at < end && *at != '"'; at++)
        if (*at == '\\' && at + 1 < end) at++;
    return at < end ? at + 1 : end;
}

static bool follows(const char *start, const char *at, const char *words) {
    return (size_t)(at - start) >= strlen(words) &&
           !memcmp(at - strlen(words), words, strlen(words));
}

#define STARTS(at, end, words)                                                                     \
    ((size_t)((end) - (at)) > sizeof(words) && !memcmp(at, words, sizeof(words) - 1))

static bool opens_node(const char *at, const char *end) {
    return STARTS(at, end, "{\"target\": \"");
}

/* A tensor may itself be called "dtype". */
static bool opens_part(const char *start, const char *at, const char *end) {
    return follows(start, at, "\"metadata\": ") || opens_node(at, end) ||
           (STARTS(at, end, "{\"dtype\": ") && !STARTS(at, end, "{\"dtype\": {"));
}

static bool has_same_text(const void *item, const void *key) {
    const tw_shared_part *a = item, *b = key;
    return a->length == b->length && !memcmp(a->text, b->text, a->length);
}

static int number_part(tw_document *document, tw_arena *arena, tw_table *seen, const char *text,
                       size_t length) {
    tw_shared_part key = {text, length, document->parts.count, .json = NULL};
    void *unshared = NULL, **slot = &unshared;
    if (!opens_node(text, text + length))
        slot = tw_table_slot(arena, seen, tw_hash_bytes(text, length), has_same_text, &key);
    if (!*slot) {
        tw_shared_part *part = *slot = TW_NEW(arena, tw_shared_part, 1);
        *part = key;
        part->text = tw_arena_string(arena, text, length);
        TW_PUSH(arena, document->parts, part);
    }
    return ((tw_shared_part *)*slot)->number;
}

/* Replaces each part by its number, in place. */
static bool condense(tw_document *document, tw_arena *arena, tw_error *error) {
    enum { LONGEST_NUMBER = 12 };
    tw_table seen = {0};
    char *out = document->text;
    const char *end = out + document->length, *kept = out, *part = NULL;
    int depth = 0, part_depth = 0;
    for (const char *at = kept; at < end;) {
        char next = *at;
        if (!part && depth > 0 && next == '{' && opens_part(kept, at, end))
            part = at, part_depth = depth;
        at = next == '"' ? skip_string(at, end) : at + 1;
        if ((next == '{' || next == '[') && ++depth > TW_MAX_JSON_NESTING)
            return tw_fail(error, TW_ERROR_INPUT, "%s is nested deeper than %d levels",
                           document->name, TW_MAX_JSON_NESTING);
        if ((next != '}' && next != ']') || --depth != part_depth || !part) continue;
        if (at - part > LONGEST_NUMBER) {
            int number = number_part(document, arena, &seen, part, (size_t)(at - part));
            out = (char *)memmove(out, kept, (size_t)(part - kept)) + (part - kept);
            out += snprintf(out, LONGEST_NUMBER, "%d", number);
            kept = at;
        }
        part = NULL;
    }
    memmove(out, kept, (size_t)(end - kept));
    document->length = (size_t)(out - document->text) + (size_t)(end - kept);
    return true;
}

bool tw_document_parse(tw_document *document, tw_arena *arena, tw_error *error) {
    if (!document->text) return true;
    if (!condense(document, arena, error)) return false;
    json_error_t cause;
    document->root = json_loadb(document->text, document->length, 0, &cause);
    free(document->text);
    document->text = NULL;
    return json_is_object(document->root) ||
           tw_fail(error, TW_ERROR_INPUT, "%s is not a JSON object: %s", document->name,
                   document->root ? "it is a list" : cause.text);
}

void tw_document_free(tw_document *document) {
    for (int i = 0; i < document->parts.count; i++)
        json_decref(document->parts.items[i]->json);
    json_decref(document->root);
    free(document->text);
    *document = (tw_document){0};
}

tw_shared_part *tw_document_part(tw_document *document, tw_arena *arena, json_t *place) {
    json_int_t number = json_is_integer(place) ? json_integer_value(place) : -1;
    if (number < 0 || number >= document->parts.count) {
        tw_shared_part *own = TW_NEW(arena, tw_shared_part, 1);
        own->number = -1;
        own->json = json_is_object(place) ? place : NULL;
        return own;
    }
    tw_shared_part *part = document->parts.items[number];
    if (!part->json) part->json = json_loadb(part->text, part->length, 0, NULL);
    return part;
}

tw_shared_part *tw_document_take(tw_document *document, tw_arena *arena, json_t *place) {
    tw_shared_part *part = tw_document_part(document, arena, place);
    if (part->number < 0) return part;
    if (part->length == 0 || !opens_node(part->text, part->text + part->length))
        return tw_document_part(document, arena, NULL);
    part->length = 0;
    return part;
}

void tw_document_give_back(tw_shared_part *part) {
    if (part->number >= 0) json_decref(part->json);
    part->json = NULL;
}
