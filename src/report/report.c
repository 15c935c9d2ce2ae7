/* Reports: what formed, what fired, what is left to the host, and the misses, with their counts. */
#include <math.h>
#include <stdlib.h>

#include "ir/json.h"
#include "passes/observers.h"
#include "report/reports.h"

/* In the order of their first mention. The index holds each one's position, by its name. */
typedef struct tallies {
    tw_tally *items;
    int count, capacity;
    tw_table index;
} tallies;

struct tw_report {
    tw_arena arena;
    tallies formed, fallbacks, fired, unknown;
    TW_VECTOR(tw_miss) misses;
    tw_table miss_index;
    double rewrite_ms;
};

/* Gathering */

/* The position of `key` in a list of `count` items. A new key gets the next. */
static int position_of(tw_report *report, tw_table *index, const char *key, int count) {
    int **position = (int **)tw_table_named(&report->arena, index, key, strlen(key));
    if (!*position) *(*position = TW_NEW(&report->arena, int, 1)) = count;
    return **position;
}

static void tally(tw_report *report, tallies *list, const char *name, int count) {
    if (count == 0) return;
    const int at = position_of(report, &list->index, name, list->count);
    if (at < list->count)
        list->items[at].count += count;
    else
        TW_PUSH(&report->arena, *list, ((tw_tally){tw_arena_strdup(&report->arena, name), count}));
}

static void write_key(tw_text *text, void *context) {
    const tw_near_miss *near = context;
    tw_text_printf(text, "%s\n%s\n%s", near->rule, near->reason, near->source ? near->source : "");
}

static void tally_operators(tw_report *report, tallies *list, const tw_counts *counts) {
    for (int i = 0; i < counts->count; i++) {
        const char *name = counts->items[i].name;
        tally(report, list, tw_arena_string(&report->arena, name, tw_plain_length(name)),
              counts->items[i].count);
    }
}

static void add_miss(tw_report *report, const tw_near_miss *near) {
    const char *key = tw_arena_text(&report->arena, write_key, (void *)near);
    const int at = position_of(report, &report->miss_index, key, report->misses.count);
    if (at < report->misses.count) {
        report->misses.items[at].count++;
        return;
    }
    tw_miss miss = {tw_arena_strdup(&report->arena, near->rule),
                    tw_arena_strdup(&report->arena, near->reason),
                    tw_arena_strdup(&report->arena, near->source),
                    1,
                    near->matched,
                    near->statements};
    TW_PUSH(&report->arena, report->misses, miss);
}

typedef struct gathering {
    tw_report *report;
    const tw_rewriter *rewriter;
    bool falls_back;
} gathering;

static bool gather(void *context) {
    const gathering *job = context;
    tw_report *report = job->report;
    const tw_rewriter *rewriter = job->rewriter;
    const tw_graph *graph = rewriter->graph;
    for (int code = 0; code < TW_OP_COUNT; code++)
        tally(report, &report->formed, TW_OPS[code].name, graph->formed[code]);
    tally(report, &report->formed, "merged_linear", graph->merged_linears);
    tally_operators(report, &report->formed, &rewriter->formed_foreign);
    tally_operators(report, &report->unknown, &rewriter->unknown);
    for (int i = 0; i < rewriter->fired.count; i++)
        tally(report, &report->fired, rewriter->fired.items[i].name,
              rewriter->fired.items[i].count);
    TW_FOR_NODES (node, graph) {
        if (job->falls_back && node->foreign && !tw_is_observer(node))
            tally(report, &report->fallbacks, node->foreign->name, 1);
        tw_phrase slow;
        if (job->falls_back && tw_is_slow_linear(node, &slow))
            add_miss(report,
                     &(tw_near_miss){"fast_kernel", node, slow.text, .source = node->source});
    }
    for (int i = 0; i < rewriter->misses.count; i++)
        add_miss(report, &rewriter->misses.items[i]);
    return true;
}

tw_report *tw_report_of(const tw_rewriter *rewriter, double rewrite_ms, bool falls_back,
                        tw_error *error) {
    tw_report *report = calloc(1, sizeof *report);
    if (report) report->rewrite_ms = rewrite_ms;
    if (report &&
        tw_arena_try(&report->arena, gather, &(gathering){report, rewriter, falls_back}, error))
        return report;
    (void)tw_fail_memory(error);
    tw_report_free(report);
    return NULL;
}

tw_report *tw_program_report(tw_program *program, int64_t tokens, tw_error *error) {
    if (!tw_engine_lock(program->engine, error)) return NULL;
    const tw_variant *variant = tw_program_variant(program, tokens, error);
    tw_report *report =
        variant ? tw_report_of(&variant->rewriter, variant->rewrite_ms, true, error) : NULL;
    tw_engine_unlock(program->engine);
    return report;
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

const tw_tally *tw_report_fired(const tw_report *report, int index) {
    return ITEM_OR_NULL(report->fired, index);
}

const tw_tally *tw_report_unknown(const tw_report *report, int index) {
    return ITEM_OR_NULL(report->unknown, index);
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
    if (report->unknown.count) print_tallies(&text, "unknown", &report->unknown);
    for (int i = 0; i < report->misses.count; i++) {
        const tw_miss *miss = &report->misses.items[i];
        tw_text_printf(&text, "missed: %d %s", miss->count, miss->rule);
        if (miss->source) {
            tw_text_add(&text, " at ");
            tw_text_add_quoted(&text, miss->source);
        }
        tw_text_printf(&text, ": %s", miss->reason);
        if (miss->matched < miss->statements)
            tw_text_printf(&text, " (%d of %d operators matched)", miss->matched, miss->statements);
        tw_text_add(&text, "\n");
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
    print_json_tallies(&text, "fired", &report->fired);
    if (report->unknown.count) print_json_tallies(&text, "unknown", &report->unknown);
    tw_text_add(&text, "\"misses\": [");
    for (int i = 0; i < report->misses.count; i++) {
        const tw_miss *miss = &report->misses.items[i];
        tw_text_printf(&text, "%s{\"rule\": \"%s\", \"reason\": ", i ? ", " : "", miss->rule);
        tw_text_add_quoted(&text, miss->reason);
        tw_text_add(&text, ", \"source\": ");
        tw_json_string(&text, miss->source);
        tw_text_printf(&text, ", \"count\": %d, \"matched\": %d, \"statements\": %d}", miss->count,
                       miss->matched, miss->statements);
    }
    tw_text_add(&text, "], \"rewrite_ms\": ");
    tw_text_add_float(&text, round(report->rewrite_ms * 1000) / 1000);
    tw_text_add(&text, "}");
    return tw_text_finish(&text, error);
}
