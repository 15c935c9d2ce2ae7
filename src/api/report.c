#include <math.h>
#include <stdlib.h>

#include "api/objects.h"

typedef TW_VECTOR(tw_tally) tallies;

struct tw_report {
    tw_arena arena;
    tallies formed, fallbacks;
    TW_VECTOR(tw_miss) misses;
    double rewrite_ms;
};

/* Gathering */

static const char *keep(tw_report *report, const char *string) {
    return string ? tw_arena_string(&report->arena, string, strlen(string)) : NULL;
}

static void tally(tw_report *report, tallies *list, const char *name, int count) {
    int at = 0;
    while (at < list->count && strcmp(list->items[at].name, name) != 0)
        at++;
    if (at < list->count)
        list->items[at].count += count;
    else if (count > 0)
        TW_PUSH(&report->arena, *list, ((tw_tally){keep(report, name), count}));
}

static bool same_string(const char *a, const char *b) {
    return a == b || (a && b && strcmp(a, b) == 0);
}

static void add_miss(tw_report *report, const tw_near_miss *near) {
    for (int i = 0; i < report->misses.count; i++) {
        tw_miss *miss = &report->misses.items[i];
        if (same_string(miss->rule, near->rule->name) && same_string(miss->reason, near->reason) &&
            same_string(miss->source, near->root->source)) {
            miss->count++;
            return;
        }
    }
    tw_miss miss = {keep(report, near->rule->name), keep(report, near->reason),
                    keep(report, near->root->source), 1};
    TW_PUSH(&report->arena, report->misses, miss);
}

typedef struct gathering {
    tw_report *report;
    const tw_variant *variant;
} gathering;

static bool gather(void *context) {
    tw_report *report = ((gathering *)context)->report;
    const tw_variant *variant = ((gathering *)context)->variant;
    const tw_graph *graph = variant->rewriter.graph;
    for (int code = 0; code < TW_OP_COUNT; code++)
        tally(report, &report->formed, TW_OPS[code].name, graph->formed[code]);
    tally(report, &report->formed, "merged_linear", graph->merged_linears);
    TW_FOR_NODES (node, graph) {
        if (node->foreign && strcmp(node->foreign->name, TW_OBSERVER) != 0)
            tally(report, &report->fallbacks, node->foreign->name, 1);
    }
    for (int i = 0; i < variant->rewriter.misses.count; i++)
        if (!variant->rewriter.misses.items[i].root->removed)
            add_miss(report, &variant->rewriter.misses.items[i]);
    report->rewrite_ms = variant->rewrite_ms;
    return true;
}

tw_report *tw_program_report(tw_program *program, int64_t tokens, tw_error *error) {
    if (!tw_engine_lock(program->engine, error)) return NULL;
    gathering job = {.variant = tw_program_variant(program, tokens, error)};
    job.report = calloc(1, sizeof *job.report);
    bool gathered =
        job.variant && job.report && tw_arena_try(&job.report->arena, gather, &job, error);
    tw_engine_unlock(program->engine);
    if (gathered) return job.report;
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_report_free(job.report);
    return NULL;
}

void tw_report_free(tw_report *report) {
    if (!report) return;
    tw_arena_free(&report->arena);
    free(report);
}

/* Reading */

#define ITEM_OR_NULL(list, index)                                                                  \
    ((index) >= 0 && (index) < (list).count ? &(list).items[index] : NULL)

const tw_tally *tw_report_formed(const tw_report *report, int index) {
    return ITEM_OR_NULL(report->formed, index);
}

const tw_tally *tw_report_fallback(const tw_report *report, int index) {
    return ITEM_OR_NULL(report->fallbacks, index);
}

const tw_miss *tw_report_miss(const tw_report *report, int index) {
    return ITEM_OR_NULL(report->misses, index);
}

double tw_report_rewrite_ms(const tw_report *report) {
    return report->rewrite_ms;
}

/* Printing */

static void print_tallies(tw_text *text, const char *heading, const tallies *list) {
    tw_text_printf(text, "%s: %s", heading, list->count ? "" : "none");
    for (int i = 0; i < list->count; i++)
        tw_text_printf(text, "%s%d %s", i ? ", " : "", list->items[i].count, list->items[i].name);
    tw_text_add(text, "\n");
}

char *tw_report_text(const tw_report *report, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    print_tallies(&text, "formed", &report->formed);
    print_tallies(&text, "fallbacks", &report->fallbacks);
    for (int i = 0; i < report->misses.count; i++) {
        const tw_miss *miss = &report->misses.items[i];
        tw_text_printf(&text, "missed: %d %s", miss->count, miss->rule);
        if (miss->source) {
            tw_text_add(&text, " at ");
            tw_text_add_quoted(&text, miss->source);
        }
        tw_text_printf(&text, ": %s\n", miss->reason);
    }
    return tw_text_finish(&text, error);
}

/* Operators' and rules' names are identifiers, and need no escapes. */
static void print_json_tallies(tw_text *text, const char *key, const tallies *list) {
    tw_text_printf(text, "\"%s\": {", key);
    for (int i = 0; i < list->count; i++)
        tw_text_printf(text, "%s\"%s\": %d", i ? ", " : "", list->items[i].name,
                       list->items[i].count);
    tw_text_add(text, "}, ");
}

char *tw_report_json(const tw_report *report, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, "{");
    print_json_tallies(&text, "formed", &report->formed);
    print_json_tallies(&text, "fallbacks", &report->fallbacks);
    tw_text_add(&text, "\"misses\": [");
    for (int i = 0; i < report->misses.count; i++) {
        const tw_miss *miss = &report->misses.items[i];
        tw_text_printf(&text, "%s{\"rule\": \"%s\", \"reason\": ", i ? ", " : "", miss->rule);
        tw_text_add_quoted(&text, miss->reason);
        tw_text_add(&text, miss->source ? ", \"source\": " : ", \"source\": null");
        if (miss->source) tw_text_add_quoted(&text, miss->source);
        tw_text_printf(&text, ", \"count\": %d}", miss->count);
    }
    tw_text_add(&text, "], \"rewrite_ms\": ");
    tw_text_add_float(&text, round(report->rewrite_ms * 1000) / 1000);
    tw_text_add(&text, "}");
    return tw_text_finish(&text, error);
}
