/* Deployments and plans: for people, and as JSON. */
#include <inttypes.h>

#include "deploy/plan.h"

enum { DIGITS = 7, COUNT_DIGITS = 15 };

void tw_write_split(tw_text *text, const tw_serving *s) {
    tw_text_printf(text, "%s, %s, tp %d", s->device, s->quantize, s->tp);
    if (s->dp > 1) tw_text_printf(text, ", dp %d", s->dp);
    if (s->ep > 1) tw_text_printf(text, ", ep %d", s->ep);
    if (s->pp > 1) tw_text_printf(text, ", pp %d", s->pp);
    if (s->prefill_tp) tw_text_printf(text, ", prefill on %d more", s->prefill_tp);
}

/* For people */

static void print_load(tw_text *text, const tw_load *load) {
    if (load->tokens) {
        tw_text_printf(text, "batch %" PRId64 ", %" PRId64 " new after %" PRId64, load->batch,
                       load->tokens, load->context);
        return;
    }
    tw_text_printf(text, "%" PRId64 " tokens in and %" PRId64 " out, ", load->prompt_tokens,
                   load->output_tokens);
    if (load->concurrency)
        tw_text_printf(text, "%" PRId64 " at once", load->concurrency);
    else
        tw_text_printf(text, "%g a second", load->rate);
}

static void print_latency(tw_text *text, const char *name, const tw_latency *l) {
    tw_text_printf(text, "%-9s %10.2f %10.2f %10.2f %10.2f", name, l->mean_ms, l->p50_ms, l->p90_ms,
                   l->p99_ms);
    if (l->high_ms > 0) tw_text_printf(text, "   %.2f to %.2f", l->low_ms, l->high_ms);
    tw_text_add(text, "\n");
}

char *tw_serving_text(const tw_serving *s, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_printf(&text, "%s on ", s->engine);
    tw_write_split(&text, s);
    tw_text_printf(&text, ", KV cache in %s: ", s->kv_cache);
    print_load(&text, &s->load);
    tw_text_add(&text, "\n\n");
    if (s->misfit) {
        tw_text_printf(&text, "does not fit: %s\n", s->misfit);
        return tw_text_finish(&text, error);
    }
    if (s->load.tokens) {
        tw_text_printf(&text, "step      %.3f ms\n", s->step_ms);
    } else {
        tw_text_printf(&text, "%-9s %10s %10s %10s %10s%s\n", "ms", "mean", "p50", "p90", "p99",
                       s->tpot.high_ms > 0 ? "   the mean's interval" : "");
        print_latency(&text, "ttft", &s->ttft);
        print_latency(&text, "tpot", &s->tpot);
        tw_text_printf(&text, "\nrequests  %.3g a second%s\n", s->requests_per_s,
                       s->is_overloaded ? ": they arrive faster, so the queue keeps growing" : "");
    }
    tw_text_printf(&text,
                   "tokens/s  %.1f, or %.1f for each of %d\nmemory    %.3g GB of weights in %.3g "
                   "GB, and room for %.0f tokens in all",
                   s->tokens_per_s, s->tokens_per_s_per_device, s->devices, s->weight_bytes / 1e9,
                   s->capacity_bytes / 1e9, s->cache_tokens);
    if (s->preemptions) tw_text_printf(&text, ": %" PRId64 " preemptions", s->preemptions);
    tw_text_printf(&text, "\n%s%s%s", *s->flags ? "flags     " : "", s->flags,
                   *s->flags ? "\n" : "");
    if (s->notes) tw_text_printf(&text, "notes     %s\n", s->notes);
    return tw_text_finish(&text, error);
}

char *tw_plan_text(const tw_plan *plan, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    if (plan->why_none)
        tw_text_printf(&text, "Nothing fits: %s.\n", plan->why_none);
    else
        tw_text_printf(&text, "%12s %7s %7s %9s %9s  %s\n", "tok/s/device", "copies", "clients",
                       "ttft ms", "tpot ms", "each copy");
    for (int i = 0; i < plan->choices.count && i < TW_SHOWN_CHOICES; i++) {
        const tw_serving *s = plan->choices.items[i];
        tw_text_printf(&text, "%12.1f %7d %7" PRId64 " %9.1f %9.2f  ", s->tokens_per_s_per_device,
                       plan->most_devices / s->devices, s->load.concurrency, s->ttft.mean_ms,
                       s->tpot.mean_ms);
        tw_write_split(&text, s);
        tw_text_printf(&text, "\n%50s%s\n", "", s->flags);
    }
    if (plan->choices.count > 0 && plan->choices.items[0]->notes)
        tw_text_printf(&text, "\n%s", plan->choices.items[0]->notes);
    tw_text_printf(&text, "\n%d cases were tried.\n", plan->tried.count);
    return tw_text_finish(&text, error);
}

/* JSON */

static void add_string(tw_text *text, const char *key, const char *string) {
    tw_text_printf(text, "\"%s\": ", key);
    if (string)
        tw_text_add_quoted(text, string);
    else
        tw_text_add(text, "null");
    tw_text_add(text, ", ");
}

/* What is 0 does not apply. */
static void add_number(tw_text *text, const char *stem, const char *key, double number,
                       int digits) {
    tw_text_printf(text, "\"%s%s\": ", stem, key);
    if (number != 0)
        tw_text_add_rounded(text, number, digits);
    else
        tw_text_add(text, "null");
    tw_text_add(text, ", ");
}

static void add_latency(tw_text *text, const char *stem, const tw_latency *l) {
    static const char *const KEYS[] = {"_ms",     "_p50_ms", "_p90_ms",
                                       "_p99_ms", "_low_ms", "_high_ms"};
    const double values[] = {l->mean_ms, l->p50_ms, l->p90_ms, l->p99_ms, l->low_ms, l->high_ms};
    for (int i = 0; i < TW_COUNT_OF(KEYS); i++)
        add_number(text, stem, KEYS[i], values[i], DIGITS);
}

static void add_serving(tw_text *text, const tw_serving *s) {
    const tw_load *load = &s->load;
    const struct {
        const char *key;
        int64_t count;
    } counts[] = {{"tp", s->tp},
                  {"dp", s->dp},
                  {"ep", s->ep},
                  {"pp", s->pp},
                  {"prefill_tp", s->prefill_tp},
                  {"devices", s->devices},
                  {"prompt_tokens", load->prompt_tokens},
                  {"output_tokens", load->output_tokens},
                  {"concurrency", load->concurrency},
                  {"weight_bytes", (int64_t)s->weight_bytes},
                  {"capacity_bytes", (int64_t)s->capacity_bytes},
                  {"cache_tokens", (int64_t)s->cache_tokens}};
    tw_text_add(text, "{");
    add_string(text, "device", s->device);
    add_string(text, "engine", s->engine);
    add_string(text, "quantize", s->quantize);
    add_string(text, "kv_cache", s->kv_cache);
    for (int i = 0; i < TW_COUNT_OF(counts); i++)
        add_number(text, "", counts[i].key, (double)counts[i].count, COUNT_DIGITS);
    add_number(text, "", "rate", load->rate, DIGITS);
    add_number(text, "", "step_ms", s->step_ms, DIGITS);
    add_latency(text, "ttft", &s->ttft);
    add_latency(text, "tpot", &s->tpot);
    add_number(text, "", "tokens_per_s", s->tokens_per_s, DIGITS);
    add_number(text, "", "tokens_per_s_per_device", s->tokens_per_s_per_device, DIGITS);
    add_number(text, "", "requests_per_s", s->requests_per_s, DIGITS);
    add_string(text, "misfit", s->misfit);
    add_string(text, "flags", s->flags);
    add_string(text, "notes", s->notes);
    tw_text_printf(text, "\"preemptions\": %" PRId64 ", \"overloaded\": %s, \"fits\": %s}",
                   s->preemptions, s->is_overloaded ? "true" : "false",
                   s->misfit ? "false" : "true");
}

char *tw_serving_json(const tw_serving *serving, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    add_serving(&text, serving);
    return tw_text_finish(&text, error);
}

static void add_servings(tw_text *text, const char *key, const tw_servings *servings) {
    tw_text_printf(text, "\"%s\": [", key);
    for (int i = 0; i < servings->count; i++) {
        tw_text_add(text, i ? ", " : "");
        add_serving(text, servings->items[i]);
    }
    tw_text_add(text, "], ");
}

char *tw_plan_json(const tw_plan *plan, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, "{");
    add_servings(&text, "choices", &plan->choices);
    add_servings(&text, "frontier", &plan->frontier);
    add_string(&text, "why_none", plan->why_none);
    tw_text_printf(&text, "\"tried\": %d}", plan->tried.count);
    return tw_text_finish(&text, error);
}
