/* A plan's HTML page. It has no script and loads nothing, and all that users name is escaped. */
#include <inttypes.h>
#include <math.h>

#include "deploy/plan.h"

enum { WIDTH = 760, HEIGHT = 420, LEFT = 70, BOTTOM = 50, MARGIN = 20, TICKS = 5 };

static const char HEAD[] =
    "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
    "<meta name=\"viewport\" content=\"width=device-width\"><title>Deployment plan</title><style>\n"
    "body{font:15px system-ui,sans-serif;max-width:60em;margin:2em auto;padding:0 1em;color:#222}\n"
    "svg{width:100%;max-width:760px}svg text{font-size:13px;fill:#444}line{stroke:#ddd}\n"
    "circle{fill:#bbb}.meets{fill:#1769aa}polyline{fill:none;stroke:#1769aa;stroke-width:2}\n"
    ".limit{stroke:#b3261e;stroke-dasharray:5 4}table{border-collapse:collapse}\n"
    "td,th{padding:.3em .7em;border-bottom:1px solid #ddd;text-align:right}\n"
    "td:last-child,th:last-child{text-align:left}\n"
    "</style></head><body><h1>Deployment plan</h1>\n";

typedef struct chart {
    tw_text *text;
    double most_ms, most_tokens;
} chart;

/* In whole pixels, which read the same in every locale. */
static long x_of(const chart *c, double ms) {
    return LEFT + lround(ms / c->most_ms * (WIDTH - LEFT - MARGIN));
}

static long y_of(const chart *c, double tokens) {
    return HEIGHT - BOTTOM - lround(tokens / c->most_tokens * (HEIGHT - BOTTOM - MARGIN));
}

/* The end of an axis that holds `value`, and whose ticks are round. */
static double round_up(double value) {
    const double unit = pow(10, floor(log10(value / TICKS))), units = value / TICKS / unit;
    return TICKS * unit * (units <= 1 ? 1 : units <= 2 ? 2 : units <= 4 ? 4 : units <= 5 ? 5 : 10);
}

static void add_split(tw_text *text, const tw_serving *serving) {
    char words[500];
    tw_write_split((tw_text[]){tw_text_over(words, sizeof words)}, serving);
    tw_text_add_html(text, words, SIZE_MAX);
}

static void draw_axes(const chart *c) {
    for (int i = 0; i <= TICKS; i++) {
        const double ms = c->most_ms * i / TICKS, tokens = c->most_tokens * i / TICKS;
        const long y = y_of(c, tokens);
        tw_text_printf(c->text,
                       "<line x1=\"%d\" x2=\"%d\" y1=\"%ld\" y2=\"%ld\"/>"
                       "<text x=\"%d\" y=\"%ld\" text-anchor=\"end\">%g</text>"
                       "<text x=\"%ld\" y=\"%d\" text-anchor=\"middle\">%g</text>\n",
                       LEFT, WIDTH - MARGIN, y, y, LEFT - 8, y + 4, tokens, x_of(c, ms),
                       HEIGHT - BOTTOM + 18, ms);
    }
    tw_text_printf(c->text,
                   "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">ms per output token</text>"
                   "<text transform=\"rotate(-90)\" x=\"%d\" y=\"14\" text-anchor=\"middle\">"
                   "tokens a second for each device</text>\n",
                   (WIDTH + LEFT) / 2, HEIGHT - 8, (BOTTOM - HEIGHT) / 2);
}

static void draw_cases(const chart *c, const tw_plan *plan) {
    for (int i = 0; i < plan->tried.count; i++) {
        const tw_serving *s = plan->tried.items[i];
        if (s->misfit || s->tpot.mean_ms > c->most_ms ||
            s->tokens_per_s_per_device > c->most_tokens)
            continue;
        tw_text_printf(c->text, "<circle%s cx=\"%ld\" cy=\"%ld\" r=\"3\"><title>",
                       tw_meets_goal(plan, s) ? " class=\"meets\"" : "", x_of(c, s->tpot.mean_ms),
                       y_of(c, s->tokens_per_s_per_device));
        add_split(c->text, s);
        tw_text_printf(c->text, ": %" PRId64 " clients, ttft %.0f ms</title></circle>\n",
                       s->load.concurrency, s->ttft.mean_ms);
    }
}

static void draw_chart(tw_text *text, const tw_plan *plan) {
    const tw_serving *last = plan->frontier.items[plan->frontier.count - 1];
    const chart c = {text, round_up(fmax(last->tpot.mean_ms, 1e-3)),
                     round_up(last->tokens_per_s_per_device)};
    tw_text_printf(text,
                   "<p>Each dot is a case, and a blue one meets the limits. The line joins those "
                   "that nothing beats within the limit on the first token.</p>\n"
                   "<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"Throughput against "
                   "latency\">\n",
                   WIDTH, HEIGHT);
    draw_axes(&c);
    if (plan->tpot_ms > 0 && plan->tpot_ms <= c.most_ms)
        tw_text_printf(text, "<line class=\"limit\" x1=\"%ld\" x2=\"%ld\" y1=\"%d\" y2=\"%d\"/>\n",
                       x_of(&c, plan->tpot_ms), x_of(&c, plan->tpot_ms), MARGIN, HEIGHT - BOTTOM);
    tw_text_add(text, "<polyline points=\"");
    for (int i = 0; i < plan->frontier.count; i++)
        tw_text_printf(text, "%ld,%ld ", x_of(&c, plan->frontier.items[i]->tpot.mean_ms),
                       y_of(&c, plan->frontier.items[i]->tokens_per_s_per_device));
    tw_text_add(text, "\"/>\n");
    draw_cases(&c, plan);
    tw_text_add(text, "</svg>\n");
}

static void list_choices(tw_text *text, const tw_plan *plan) {
    tw_text_add(text, "<table><tr><th>Tokens/s for each device<th>Copies<th>Clients<th>ttft ms"
                      "<th>tpot ms<th>Each copy</tr>\n");
    for (int i = 0; i < plan->choices.count && i < TW_SHOWN_CHOICES; i++) {
        const tw_serving *s = plan->choices.items[i];
        tw_text_printf(text, "<tr><td>%.1f<td>%d<td>%" PRId64 "<td>%.1f<td>%.2f<td>",
                       s->tokens_per_s_per_device, plan->most_devices / s->devices,
                       s->load.concurrency, s->ttft.mean_ms, s->tpot.mean_ms);
        add_split(text, s);
        tw_text_add(text, "<br><code>");
        tw_text_add_html(text, s->flags, SIZE_MAX);
        tw_text_add(text, "</code></tr>\n");
    }
    tw_text_add(text, "</table>\n");
    if (!plan->choices.items[0]->notes) return;
    tw_text_add(text, "<p>");
    tw_text_add_html(text, plan->choices.items[0]->notes, SIZE_MAX);
    tw_text_add(text, "</p>\n");
}

char *tw_plan_html(const tw_plan *plan, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, HEAD);
    if (plan->why_none) {
        tw_text_add(&text, "<p>Nothing fits: ");
        tw_text_add_html(&text, plan->why_none, SIZE_MAX);
        tw_text_add(&text, ".</p>\n");
    }
    if (plan->frontier.count > 0) draw_chart(&text, plan);
    if (plan->choices.count > 0) list_choices(&text, plan);
    tw_text_add(&text, "</body></html>\n");
    return tw_text_finish(&text, error);
}
