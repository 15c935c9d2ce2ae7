/* The reader's steps, and the versions that it accepts. */
#include <stdio.h>
#include <stdlib.h>

#include "import/pt2/pt2.h"
#include "import/pt2/reader.h"

enum { SCHEMA_MAJOR = 8, METADATA_VERSION = 3 };

bool tw_pt2_is_built_in(void) {
    return true;
}

/* Running a step with both arenas */

typedef struct attempt {
    tw_reader *reader;
    bool (*step)(tw_reader *r);
} attempt;

static bool run_step(void *context) {
    const attempt *a = context;
    return a->step(a->reader);
}

static bool run_with_scratch(void *context) {
    tw_reader *r = ((const attempt *)context)->reader;
    return tw_arena_try(&r->scratch, run_step, context, r->error);
}

bool tw_reader_try(tw_reader *r, bool (*step)(tw_reader *r)) {
    return tw_arena_try(&r->model->graph->arena, run_with_scratch, &(attempt){r, step}, r->error);
}

static void free_documents(tw_reader *r) {
    for (int i = 0; i < TW_PT2_DOCUMENTS; i++)
        tw_document_free(&r->documents[i]);
}

void tw_reader_free(tw_reader *r) {
    free_documents(r);
    tw_arena_free(&r->scratch);
}

/* The program */

/* PyTorch raises the minor version for additions, which fail by name where they are used. */
static bool check_schema(tw_reader *r, json_t *program) {
    json_t *version = json_object_get(program, "schema_version");
    json_t *major = json_object_get(version, "major");
    if (!json_is_integer(major)) return tw_malformed(r, "the program has no schema version");
    return json_integer_value(major) == SCHEMA_MAJOR ||
           tw_unsupported(
               r,
               "the program has schema version %lld.%lld, which is %s than the version "
               "%d that this tensorweld reads",
               json_integer_value(major), json_integer_value(json_object_get(version, "minor")),
               json_integer_value(major) > SCHEMA_MAJOR ? "newer" : "older", SCHEMA_MAJOR);
}

static bool read_metadata(tw_reader *r, json_t *metadata) {
    tw_decoder_facts *facts = &r->model->decoder;
    json_int_t version = json_integer_value(json_object_get(metadata, "version"));
    if (version < 1 || version > METADATA_VERSION)
        return tw_unsupported(r,
                              "this is version %lld of tensorweld's metadata, and this tensorweld "
                              "reads versions 1 to %d",
                              version, METADATA_VERSION);
    facts->is_decoder = !strcmp(tw_json_text(metadata, "kind"), "decoder");
    facts->exact_capacity = json_is_true(json_object_get(metadata, "exact_capacity"));
    facts->cache_window = json_integer_value(json_object_get(metadata, "cache_window"));
    facts->max_length = json_integer_value(json_object_get(metadata, "max_length"));
    facts->recompute_after = json_integer_value(json_object_get(metadata, "recompute_after"));
    json_t *stops = json_object_get(metadata, "stop_tokens");
    for (size_t i = 0; i < json_array_size(stops); i++)
        TW_PUSH(&r->model->graph->arena, facts->stop_tokens,
                json_integer_value(json_array_get(stops, i)));
    return true;
}

static void read_guards(tw_reader *r, json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_string(json_array_get(list, i)))
            tw_read_guard(r, json_string_value(json_array_get(list, i)));
}

bool tw_read_program(tw_reader *r) {
    tw_document *program = &r->documents[TW_PT2_PROGRAM], *ours = &r->documents[TW_PT2_METADATA];
    if (!tw_document_parse(ours, &r->scratch, r->error) ||
        (ours->root && !read_metadata(r, ours->root)) ||
        !tw_document_parse(program, &r->scratch, r->error) || !check_schema(r, program->root))
        return false;
    json_t *module = json_object_get(program->root, "graph_module");
    r->builder = tw_builder_at(r->model->graph, NULL, r->error);
    r->top.graph = json_object_get(module, "graph");
    tw_read_inputs(r, json_object_get(json_object_get(module, "signature"), "input_specs"));
    if (tw_failed(r->error)) return false;
    read_guards(r, json_object_get(program->root, "guards_code"));
    read_guards(r, json_object_get(ours->root, "conditions"));
    tw_read_nodes(r, &r->top);
    if (!tw_failed(r->error)) tw_read_outputs(r, module);
    return !tw_failed(r->error);
}

/* The archive */

/* An absent member is taken to hold `expected`. */
static bool check_mark(tw_reader *r, const char *name, const char *expected) {
    size_t length;
    char *text = tw_archive_read(r->model->archive, name, &length, r->error);
    if (text && strcmp(text, expected) != 0)
        (void)tw_unsupported(r, "the archive's %s is '%.20s', and this tensorweld reads only '%s'",
                             name, text, expected);
    free(text);
    return !tw_failed(r->error);
}

static bool fetch(tw_reader *r, int which, const char *folder, const char *ending) {
    tw_document *document = &r->documents[which];
    document->name = tw_archive_find(r->model->archive, folder, ending);
    if (document->name)
        document->text =
            tw_archive_read(r->model->archive, document->name, &document->length, r->error);
    return !tw_failed(r->error);
}

static bool fetch_documents(tw_reader *r) {
    if (!check_mark(r, "archive_format", "pt2") || !check_mark(r, "archive_version", "0") ||
        !check_mark(r, "byteorder", __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? "big" : "little") ||
        !fetch(r, TW_PT2_PROGRAM, "models/model.json", "model.json"))
        return false;
    if (!r->documents[TW_PT2_PROGRAM].text)
        return tw_malformed(r, "the archive has no models/model.json, as torch.export.save writes");
    if (tw_archive_find(r->model->archive, "data/weights/model.pt", ".pt"))
        return tw_unsupported(r, "the weights are pickled, as older PyTorch saved them, and "
                                 "tensorweld never reads a pickle: export the model again");
    return fetch(r, TW_PT2_WEIGHTS, "data/weights/model_weights", "_config.json") &&
           fetch(r, TW_PT2_CONSTANTS, "data/constants/model_constants", "_config.json") &&
           fetch(r, TW_PT2_METADATA, "extra/tensorweld.json", ".json");
}

/* The checksums are compared while the program is parsed, which takes one thread. */
static bool read_with_weights(tw_reader *r, int threads) {
    for (int i = 0; i < r->members.count; i++)
        if (!tw_archive_map(r->model->archive, r->members.items[i], r->error)) return false;
    tw_checking *checking =
        tw_start_checking(r->model->archive, r->members.items, r->members.count, threads, r->error);
    if (!checking) return false;
    tw_reader_try(r, tw_read_program);
    free_documents(r); /* where they are Python's, they hold a lock that the checksums need */
    return tw_finish_checking(checking, r->error);
}

bool tw_pt2_load(tw_model *model, const char *path, int threads, tw_error *error) {
    tw_reader r = {.model = model, .error = error};
    model->archive = tw_archive_open(path, error);
    bool loaded = model->archive && fetch_documents(&r) && tw_reader_try(&r, tw_read_payloads) &&
                  (threads ? read_with_weights(&r, threads) : tw_reader_try(&r, tw_read_program)) &&
                  tw_reader_try(&r, tw_place_weights);
    tw_reader_free(&r);
    return loaded;
}
