#include "generate/batch_runner.h"

#include <stdlib.h>

#include "generate/runner.h"

static tw_cache_layout dense_layout(const tw_runner *dense) {
    tw_cache_layout layout = {1, {{.page_bytes = 0}}};
    for (int i = 0; i < dense->model->inputs.count; i++) {
        const tw_written written = tw_written_kind(dense, i);
        if (written)
            layout.groups[written == TW_WRITTEN_KV ? 0 : TW_STATE_GROUP].page_bytes +=
                tw_page_bytes(&dense->model->graph->inputs.items[i]->type);
    }
    if (layout.groups[0].page_bytes == 0) layout.groups[0].page_bytes = TW_PAGE_TOKENS;
    return layout;
}

bool tw_batch_runner_open(tw_batch_runner *runner, tw_engine *engine, const tw_model *model,
                          const tw_generator_settings *settings, tw_error *error) {
    runner->dense = tw_runner_create(engine, model, error);
    if (!runner->dense) return false;
    runner->paged = tw_paged_runner_create(engine, runner->dense, settings, &runner->layout, error);
    if (runner->paged || error->status == TW_ERROR_MEMORY) return runner->paged != NULL;
    if (settings->int8_cache) {
        error->status = TW_ERROR_UNSUPPORTED;
        tw_error_prefix(error, "the model cannot have an int8 KV cache: ");
        return false;
    }
    runner->unpaged = *error;
    runner->layout = dense_layout(runner->dense);
    tw_error_clear(error);
    return true;
}

/* Frees the caches of all but the batch's requests. */
static void keep_caches(tw_batch_runner *runner, const tw_batch *batch) {
    for (struct tw_dense_cache **link = &runner->caches, *each; (each = *link);) {
        bool is_kept = false;
        for (int64_t i = 0; i < batch->entry_count; i++)
            is_kept |= batch->entries[i].request == each->request;
        if (is_kept) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        tw_kv_cache_free(each->cache);
        free(each);
    }
}

void tw_batch_runner_close(tw_batch_runner *runner) {
    keep_caches(runner, &(tw_batch){0});
    free(runner->logits);
    tw_paged_runner_free(runner->paged);
    tw_runner_free(runner->dense);
}

static tw_kv_cache *cache_of(tw_batch_runner *runner, int64_t request, tw_error *error) {
    struct tw_dense_cache *own = runner->caches;
    while (own && own->request != request)
        own = own->next;
    if (!own) {
        own = malloc(sizeof *own);
        if (!own) return tw_no_memory(error);
        *own = (struct tw_dense_cache){request, NULL, runner->caches};
        runner->caches = own;
    }
    if (!own->cache) own->cache = tw_runner_create_cache(runner->dense, 1, error);
    return own->cache;
}

static bool run_alone(tw_batch_runner *runner, const tw_batch_entry *entry, float *logits,
                      const tw_host *host, tw_error *error) {
    tw_kv_cache *cache = cache_of(runner, entry->request, error);
    if (!cache) return false;
    const bool starts_again = entry->past == runner->dense->model->decoder.recompute_after;
    tw_kv_cache_set_length(cache, starts_again ? 0 : entry->past);
    tw_sequence *sequence = tw_sequence_create(NULL, error);
    const bool ran =
        sequence &&
        tw_sequence_append(sequence, entry->tokens, entry->past + entry->count, error) &&
        tw_runner_step_from(runner->dense, entry->source, cache, &sequence, logits, host, error);
    tw_sequence_free(sequence);
    return ran;
}

bool tw_batch_runner_step(tw_batch_runner *runner, const tw_batch *batch, const tw_host *host,
                          int64_t *culprit, tw_error *error) {
    const int64_t vocabulary = runner->dense->vocabulary, rows = tw_wanted_rows(batch);
    if (runner->paged) tw_paged_runner_move(runner->paged, batch);
    if (rows > 0 && rows > runner->logits_rows) {
        free(runner->logits);
        runner->logits = malloc((size_t)(rows * vocabulary) * sizeof *runner->logits);
        runner->logits_rows = runner->logits ? rows : 0;
        if (!runner->logits) return tw_fail_memory(error);
    }
    if (runner->paged)
        return tw_paged_runner_step(runner->paged, batch, runner->logits, host, culprit, error);
    keep_caches(runner, batch);
    for (int64_t i = 0; i < batch->entry_count; i++) {
        float *logits = runner->logits + i * vocabulary;
        if (batch->entries[i].wanted != 1)
            return tw_fail(error, TW_ERROR_RANK,
                           "the first rank pages its cache, and this does not");
        if (run_alone(runner, &batch->entries[i], logits, host, error)) continue;
        *culprit = i;
        return false;
    }
    return true;
}
