#include "ranks.h"

#include <pthread.h>

#include "base/text.h"

void ranks_start(ranks *all, int count, connection how, const tw_option *options) {
    tw_error error;
    tw_engine *engines[MOST_RANKS];
    *all = (ranks){.count = count};
    sockets_connect(all->sockets, count);
    for (int i = 0; i < count; i++) {
        bool shares = how == SHARED_MEMORY || (how == MIXED && i < count - 1);
        tw_option given[16] = {{"threads", "1"}, {"shared_memory", shares ? "true" : "false"}};
        int given_count = 2;
        for (const tw_option *option = options; option && option->key; option++)
            given[given_count++] = *option;
        engines[i] = all->each[i].engine = engine_of(given, given_count);
        tw_transport transport = sockets_transport(&all->sockets[i], i, count);
        if (how != IN_PROCESS) REQUIRE(tw_engine_join(engines[i], &transport, &error));
    }
    if (how == IN_PROCESS) REQUIRE(tw_engines_join(engines, count, &error));
}

static void rank_clear(rank *one) {
    call_free(&one->call);
    tw_program_free(one->program);
    *one = (rank){.engine = one->engine};
}

void ranks_stop(ranks *all) {
    for (int i = 0; i < all->count; i++) {
        rank_clear(&all->each[i]);
        tw_engine_free(all->each[i].engine);
        sockets_close(&all->sockets[i]);
    }
}

void rank_prepare(rank *one, int number, int count, const char *text, const int64_t *symbols) {
    char buffer[8192];
    tw_text own = tw_text_over(buffer, sizeof buffer);
    for (; *text; text++) {
        if (*text == '$') {
            tw_text_printf(&own, "%d", number);
        } else if (strncmp(text, "GROUP", 5) == 0) {
            for (int i = 0; i < count; i++)
                tw_text_printf(&own, "%s%d%s", i ? ", " : "[", i, i == count - 1 ? "]" : "");
            text += 4;
        } else {
            tw_text_printf(&own, "%c", *text);
        }
    }
    rank_clear(one);
    tw_graph *graph = graph_of(buffer);
    one->program = program_of(one->engine, buffer);
    REQUIRE(call_prepare(&one->call, graph, one->program, symbols));
    tw_graph_free(graph);
}

void ranks_prepare(ranks *all, const char *text, const int64_t *symbols) {
    for (int i = 0; i < all->count; i++)
        rank_prepare(&all->each[i], i, all->count, text, symbols);
}

static void *run_rank(void *argument) {
    rank *one = argument;
    if (one->program) call_run(&one->call, one->program, NULL, &one->error);
    return NULL;
}

void ranks_try(ranks *all) {
    pthread_t threads[MOST_RANKS];
    for (int i = 0; i < all->count; i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_rank, &all->each[i]) == 0);
    for (int i = 0; i < all->count; i++)
        pthread_join(threads[i], NULL);
}

void ranks_run(ranks *all) {
    ranks_try(all);
    for (int i = 0; i < all->count; i++)
        assert_ok(&all->each[i].error);
}

int formed(tw_program *program, int64_t tokens, const char *name) {
    tw_error error;
    tw_report *report = tw_program_report(program, tokens, &error);
    assert_ok(&error);
    int count = 0;
    for (int i = 0; tw_report_formed(report, i); i++)
        if (!strcmp(tw_report_formed(report, i)->name, name))
            count = tw_report_formed(report, i)->count;
    tw_report_free(report);
    return count;
}

void fill_with(const tw_tensor *tensor, double value) {
    for (int64_t i = 0, count = tw_tensor_elements(tensor); i < count; i++)
        tw_tensor_set(tensor, i, value);
}

void fill_seeded(const tw_tensor *tensor, uint64_t seed) {
    for (int64_t i = 0, count = tw_tensor_elements(tensor); i < count; i++)
        tw_tensor_set(tensor, i, (random_below(&seed, 2000) - 999.5) / 1000);
}

bool same_bits(const tw_tensor *a, const tw_tensor *b) {
    size_t bytes = (size_t)tw_tensor_elements(a) * tw_dtype_size(a->dtype);
    return tw_tensor_elements(a) == tw_tensor_elements(b) &&
           (bytes == 0 || memcmp(a->data, b->data, bytes) == 0);
}
