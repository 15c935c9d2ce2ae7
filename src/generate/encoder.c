/* An encoder runs the sequences of each length together, and so needs no padding and no mask. */
#include "tensorweld/encoder.h"

#include <inttypes.h>
#include <stdlib.h>

#include "engine/program.h"
#include "generate/runner.h"

enum { MOST_RUN_TOKENS = 2048 }; /* bounds the workspace */

struct tw_encoder {
    const tw_model *model;
    tw_program *program;
    int ids; /* which input those are */
    int64_t width;
    tw_tensor inputs[];
};

static bool has_encoder_form(tw_encoder *e) {
    const tw_graph *graph = e->model->graph;
    int given = 0;
    for (int i = 0; i < graph->inputs.count; i++)
        if (!e->model->inputs.items[i].is_held) e->ids = i, given++;
    if (given != 1 || graph->last->operand_count != 1) return false;
    const tw_type *ids = &graph->inputs.items[e->ids]->type,
                  *out = &tw_operand(graph->last, 0)->type;
    if (ids->dtype != TW_I64 || ids->rank != 2 || out->dtype != TW_F32 || out->rank != 2 ||
        !tw_size_equal(out->dims[0], ids->dims[0]) || !tw_size_is_constant(out->dims[1]))
        return false;
    e->width = out->dims[1].constant;
    return e->width > 0 && e->width <= INT32_MAX;
}

tw_encoder *tw_encoder_create(tw_engine *engine, const tw_model *model, tw_error *error) {
    tw_error_clear(error);
    tw_encoder *e = calloc(1, sizeof *e + (size_t)model->inputs.count * sizeof *e->inputs);
    if (!e) return tw_no_memory(error);
    e->model = model;
    if (!has_encoder_form(e))
        tw_error_set(error, TW_ERROR_INPUT,
                     "%s is not an encoder as 'tensorweld export' writes one", model->path);
    else if (tw_take_weights(model, e->inputs, error))
        e->program = tw_compile(engine, model->graph, error);
    if (e->program) return e;
    free(e);
    return NULL;
}

void tw_encoder_free(tw_encoder *encoder) {
    if (encoder) tw_program_free(encoder->program);
    free(encoder);
}

int64_t tw_encoder_width(const tw_encoder *encoder) {
    return encoder->width;
}

tw_program *tw_encoder_program(const tw_encoder *encoder) {
    return encoder->program;
}

typedef struct sequence {
    const int64_t *tokens;
    int64_t length;
    float *embedding;
} sequence;

static int by_length(const void *a, const void *b) {
    const int64_t first = ((const sequence *)a)->length, second = ((const sequence *)b)->length;
    return (first > second) - (first < second);
}

static bool run_alike(tw_encoder *e, const sequence *alike, int64_t count, const tw_host *host,
                      tw_error *error) {
    const size_t length = (size_t)alike->length, width = (size_t)e->width;
    int64_t *ids = calloc((size_t)count * length, sizeof *ids);
    float *rows = calloc((size_t)count * width, sizeof *rows);
    bool ran = (ids && rows) || tw_fail_memory(error);
    for (size_t i = 0; ran && i < (size_t)count; i++)
        memcpy(ids + i * length, alike[i].tokens, length * sizeof *ids);
    e->inputs[e->ids] = tw_tensor_dense(ids, TW_I64, 2, (int64_t[]){count, alike->length});
    const tw_tensor out = tw_tensor_dense(rows, TW_F32, 2, (int64_t[]){count, e->width});
    ran =
        ran && tw_program_run(e->program, e->inputs, e->model->inputs.count, &out, 1, host, error);
    for (size_t i = 0; ran && i < (size_t)count; i++)
        memcpy(alike[i].embedding, rows + i * width, width * sizeof *rows);
    free(ids);
    free(rows);
    return ran;
}

bool tw_encoder_embed(tw_encoder *encoder, const int64_t *tokens, const int64_t *lengths,
                      int64_t count, float *embeddings, const tw_host *host, tw_error *error) {
    tw_error_clear(error);
    const int64_t stated = encoder->model->decoder.max_length,
                  most = stated > 0 ? stated : INT32_MAX;
    for (int64_t i = 0; i < count; i++)
        if (lengths[i] < 1 || lengths[i] > most)
            return tw_fail(error, TW_ERROR_INPUT,
                           "sequence %" PRId64 " has %" PRId64
                           " tokens, and the model takes from 1 to %" PRId64,
                           i, lengths[i], most);
    if (count <= 0) return true;
    sequence *all = calloc((size_t)count, sizeof *all);
    if (!all) return tw_fail_memory(error);
    for (int64_t i = 0; i < count; tokens += lengths[i++]) {
        float *own = embeddings + i * encoder->width;
        all[i] = (sequence){tokens, lengths[i], own};
    }
    qsort(all, (size_t)count, sizeof *all, by_length);
    /* With one scale for a whole tensor, a sequence would feel the others. */
    const int64_t room = encoder->program->pipeline->quantisation.per_tensor ? 0 : MOST_RUN_TOKENS;
    bool ran = true;
    for (int64_t first = 0, end = 0; ran && first < count; first = end) {
        const int64_t length = all[first].length;
        for (end++; end < count && all[end].length == length; end++)
            if ((end + 1 - first) * length > room) break;
        ran = run_alike(encoder, all + first, end - first, host, error);
    }
    free(all);
    return ran;
}
