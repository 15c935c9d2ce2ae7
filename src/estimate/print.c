/* Estimates and sweeps: for people, as JSON and as CSV. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "engine/engine.h"

enum { TIME_DIGITS = 7, COUNT_DIGITS = 15 };

static const double GIGA = 1e9;

static double total_bytes(const tw_estimate *e) {
    return e->weight_bytes + e->cache_bytes + e->activation_bytes;
}

/* One estimate, for people */

static tw_phrase show_bytes(double bytes) {
    static const char *const UNITS[] = {"bytes", "kB", "MB", "GB", "TB"};
    tw_phrase phrase;
    int unit = 0;
    for (; bytes >= 999.5 && unit + 1 < TW_COUNT_OF(UNITS); unit++)
        bytes /= 1000;
    tw_text_printf((tw_text[]){tw_text_over(phrase.text, sizeof phrase.text)}, "%.3g %s", bytes,
                   UNITS[unit]);
    return phrase;
}

static void print_fit(tw_text *text, const tw_estimate *e) {
    if (e->excess_bytes == 0) {
        tw_text_add(text, "fits");
        return;
    }
    tw_text_printf(text, "does not fit, by %s; ", show_bytes(e->excess_bytes).text);
    if (e->least_tp)
        tw_text_printf(text, "the least tp that would is %d", e->least_tp);
    else
        tw_text_add(text, "no greater tp would");
}

static void print_summary(tw_text *text, const tw_estimate *e) {
    tw_text_printf(text,
                   "%s, tp %d, quantize %s: batch %" PRId64 ", %" PRId64 " token%s after %" PRId64
                   "\n\nstep      %.3f ms, bound by %s",
                   e->device, e->tp, e->quantize, e->batch, e->tokens, e->tokens == 1 ? "" : "s",
                   e->context, e->step_ms, tw_bound_name(e->bound));
    if (e->host_ms > 0)
        tw_text_printf(text, " (device %.3f ms, host %.3f ms)", e->device_ms, e->host_ms);
    tw_text_printf(text,
                   "\ntokens/s  %.1f, or %.1f per device\nmemory    %s of %s: ", e->tokens_per_s,
                   e->tokens_per_s_per_device, show_bytes(total_bytes(e)).text,
                   show_bytes(e->capacity_bytes).text);
    print_fit(text, e);
    tw_text_printf(text, "\n          weights %s, KV cache %s, activations %s\n",
                   show_bytes(e->weight_bytes).text, show_bytes(e->cache_bytes).text,
                   show_bytes(e->activation_bytes).text);
    if (*e->lacking)
        tw_text_printf(text, "widened   %s, for which the device has no products\n", e->lacking);
    for (const tw_chosen_threshold *t = e->thresholds; t < e->thresholds + e->threshold_count;
         t++) {
        if (t->tokens)
            tw_text_printf(text, "auto      %s is %" PRId64 "\n", t->option, t->tokens);
        else
            tw_text_printf(text, "auto      %s is never\n", t->option);
    }
}

static void print_operators(tw_text *text, const tw_estimate *e) {
    tw_text_printf(text, "\n%-38s %5s %10s %6s %8s %8s  %s\n", "operator", "nodes", "ms", "share",
                   "GB/s", "Top/s", "bound by");
    for (const tw_operator_estimate *o = e->operators; o < e->operators + e->operator_count; o++)
        tw_text_printf(text, "%-38s %5d %10.3f %5.1f%% %8.1f %8.2f  %s\n", o->name, o->count, o->ms,
                       100 * o->ms / e->device_ms, o->bytes / o->ms * 1e-6, o->ops / o->ms * 1e-9,
                       tw_bound_name(o->bound));
}

static void print_gain(tw_text *text, const tw_estimate *e, const char *name, double ms) {
    tw_text_printf(text, "%-38s %5s %10.3f %5.1f%%\n", name, ms < 0 ? "loses" : "gains", fabs(ms),
                   100 * fabs(ms) / (e->device_ms + ms));
}

char *tw_estimate_text(const tw_estimate *estimate, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    print_summary(&text, estimate);
    print_operators(&text, estimate);
    if (estimate->fusion_count)
        tw_text_printf(&text, "\n%-44s %10s %6s\n", "fusion, against the step without it", "ms",
                       "share");
    for (int i = 0; i < estimate->fusion_count; i++)
        print_gain(&text, estimate, estimate->fusions[i].name, estimate->fusions[i].ms);
    if (estimate->fusion_count)
        print_gain(&text, estimate, "all", estimate->unfused_ms - estimate->device_ms);
    return tw_text_finish(&text, error);
}

/* The fields that JSON and CSV share */

typedef struct field {
    const char *key;
    enum { STRING, FLAG, TIME, COUNT, COUNT_OR_NONE } kind;
    double number;
    const char *string;
} field;

enum { FIELD_COUNT = 21 };

typedef struct fields {
    field items[FIELD_COUNT];
} fields;

static fields fields_of(const tw_estimate *e) {
    return (fields){{
        {"device", STRING, 0, e->device},
        {"tp", COUNT, e->tp, NULL},
        {"quantize", STRING, 0, e->quantize},
        {"batch", COUNT, (double)e->batch, NULL},
        {"tokens", COUNT, (double)e->tokens, NULL},
        {"context", COUNT, (double)e->context, NULL},
        {"step_ms", TIME, e->step_ms, NULL},
        {"device_ms", TIME, e->device_ms, NULL},
        {"host_ms", TIME, e->host_ms, NULL},
        {"tokens_per_s", TIME, e->tokens_per_s, NULL},
        {"tokens_per_s_per_device", TIME, e->tokens_per_s_per_device, NULL},
        {"bound", STRING, 0, tw_bound_name(e->bound)},
        {"lacking", STRING, 0, e->lacking},
        {"weight_bytes", COUNT, e->weight_bytes, NULL},
        {"cache_bytes", COUNT, e->cache_bytes, NULL},
        {"activation_bytes", COUNT, e->activation_bytes, NULL},
        {"memory_bytes", COUNT, total_bytes(e), NULL},
        {"capacity_bytes", COUNT, e->capacity_bytes, NULL},
        {"fits", FLAG, e->excess_bytes == 0, NULL},
        {"excess_bytes", COUNT, e->excess_bytes, NULL},
        {"least_tp", COUNT_OR_NONE, e->least_tp, NULL},
    }};
}

static void print_value(tw_text *text, const field *f, void (*add_string)(tw_text *, const char *),
                        const char *none) {
    if (f->kind == STRING)
        add_string(text, f->string);
    else if (f->kind == FLAG)
        tw_text_add(text, f->number != 0 ? "true" : "false");
    else if (f->kind == TIME)
        tw_text_add_rounded(text, f->number, TIME_DIGITS);
    else if (f->kind == COUNT_OR_NONE && f->number == 0)
        tw_text_add(text, none);
    else
        tw_text_add_rounded(text, ceil(f->number), COUNT_DIGITS);
}

/* JSON */

static void print_members(tw_text *text, const field *members, int count) {
    for (int i = 0; i < count; i++) {
        tw_text_printf(text, "%s\"%s\": ", i ? ", " : "", members[i].key);
        print_value(text, &members[i], tw_text_add_quoted, "null");
    }
}

static void print_json_operator(tw_text *text, const tw_operator_estimate *o) {
    const field members[] = {{"operator", STRING, 0, o->name},
                             {"count", COUNT, o->count, NULL},
                             {"ms", TIME, o->ms, NULL},
                             {"ops", COUNT, round(o->ops), NULL},
                             {"bytes", COUNT, round(o->bytes), NULL},
                             {"bound", STRING, 0, tw_bound_name(o->bound)}};
    tw_text_add(text, "{");
    print_members(text, members, TW_COUNT_OF(members));
    tw_text_add(text, "}");
}

/* The members, and the closing brace. */
static void print_json(tw_text *text, const tw_estimate *e) {
    print_members(text, fields_of(e).items, FIELD_COUNT);
    tw_text_add(text, ", \"thresholds\": {");
    for (int i = 0; i < e->threshold_count; i++) {
        const tw_chosen_threshold *t = &e->thresholds[i];
        tw_text_add(text, i ? ", " : "");
        print_members(text, &(field){t->option, COUNT_OR_NONE, (double)t->tokens, NULL}, 1);
    }
    tw_text_add(text, "}, \"operators\": [");
    for (int i = 0; i < e->operator_count; i++) {
        tw_text_add(text, i ? ", " : "");
        print_json_operator(text, &e->operators[i]);
    }
    tw_text_add(text, "]");
    if (e->unfused_ms > 0) {
        tw_text_add(text, ", \"fusions\": {");
        for (int i = 0; i < e->fusion_count; i++) {
            tw_text_add(text, i ? ", " : "");
            print_members(text, &(field){e->fusions[i].name, TIME, e->fusions[i].ms, NULL}, 1);
        }
        tw_text_add(text, "}, ");
        print_members(text, &(field){"unfused_ms", TIME, e->unfused_ms, NULL}, 1);
    }
    tw_text_add(text, "}");
}

char *tw_estimate_json(const tw_estimate *estimate, const tw_report *report, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    char *reported = report ? tw_report_json(report, error) : NULL;
    if (report && !reported) return NULL;
    if (reported)
        tw_text_printf(&text, "%.*s, ", (int)strlen(reported) - 1, reported);
    else
        tw_text_add(&text, "{");
    free(reported);
    print_json(&text, estimate);
    return tw_text_finish(&text, error);
}

char *tw_sweep_json(tw_estimate *const *estimates, int count, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, "{\"cases\": [");
    for (int i = 0; i < count; i++) {
        tw_text_add(&text, i ? ", {" : "{");
        print_json(&text, estimates[i]);
    }
    tw_text_add(&text, "]}");
    return tw_text_finish(&text, error);
}

/* Sweeps */

/* An apostrophe keeps a spreadsheet from taking the cell for a formula. */
static void add_cell(tw_text *text, const char *string) {
    const bool is_formula = *string && strchr("=+-@\t\r", *string);
    const char *quote = is_formula || strpbrk(string, ",;\"\t\r\n") ? "\"" : "";
    tw_text_printf(text, "%s%s", quote, is_formula ? "'" : "");
    for (; *string; string++)
        tw_text_printf(text, "%c%s", *string, *string == '"' ? "\"" : "");
    tw_text_add(text, quote);
}

char *tw_sweep_csv(tw_estimate *const *estimates, int count, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    for (int row = -1; row < count; row++) {
        const fields all = fields_of(row < 0 ? &(tw_estimate){0} : estimates[row]);
        for (int i = 0; i < FIELD_COUNT; i++) {
            if (row < 0)
                tw_text_add(&text, all.items[i].key);
            else
                print_value(&text, &all.items[i], add_cell, "");
            tw_text_add(&text, i + 1 < FIELD_COUNT ? "," : "\n");
        }
    }
    return tw_text_finish(&text, error);
}

char *tw_sweep_text(tw_estimate *const *estimates, int count, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    int width = (int)strlen("device");
    for (int i = 0; i < count; i++)
        width = (int)tw_max(width, (int64_t)strlen(estimates[i]->device));
    tw_text_printf(&text, "%-*s %3s %-11s %5s %7s %7s %10s %12s  %-8s %7s\n", width, "device", "tp",
                   "quantize", "batch", "tokens", "context", "step ms", "tok/s/device", "bound by",
                   "GB");
    for (int i = 0; i < count; i++) {
        const tw_estimate *e = estimates[i];
        tw_text_printf(
            &text,
            "%-*s %3d %-11s %5" PRId64 " %7" PRId64 " %7" PRId64 " %10.3f %12.1f  %-8s %7.1f  ",
            width, e->device, e->tp, e->quantize, e->batch, e->tokens, e->context, e->step_ms,
            e->tokens_per_s_per_device, tw_bound_name(e->bound), total_bytes(e) / GIGA);
        print_fit(&text, e);
        tw_text_add(&text, "\n");
    }
    return tw_text_finish(&text, error);
}
