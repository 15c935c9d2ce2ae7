/* The HTML page. It has no script and loads nothing, and all that the graph names is escaped. */
#include <stdlib.h>

#include "report/reports.h"

enum { ROW = 26, BOX = 22, LEFT = 110, WIDTH = 560, LONGEST_LABEL = 60, COLOURS = 8, PLAIN = -1 };

static const char HEAD[] =
    "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<meta name=\"viewport\" content=\"width=device-width\">\n"
    "<title>tensorweld: what fused</title>\n<style>\n"
    "body{font:15px/1.45 system-ui,sans-serif;margin:2em auto;max-width:1400px;padding:0 1em;"
    "color:#1c2330;background:#fff}\n"
    "table{border-collapse:collapse}td,th{padding:.3em .8em;border-bottom:1px solid #d5d9e0;"
    "text-align:left;vertical-align:top;overflow-wrap:break-word;max-width:40em}\n"
    "summary{cursor:pointer;font-weight:600;padding:.4em 0}"
    "summary span,figcaption,.note{color:#5a6372;font-weight:400}\n"
    ".pair{display:flex;gap:1em;align-items:flex-start}figure{margin:0;flex:1}\n"
    "svg{width:100%;font:12px ui-monospace,monospace}path{fill:none;stroke:#8a93a3}\n"
    "rect{fill:#fff;stroke:#aab1bd}.changed rect{fill:#eceef2;stroke-dasharray:3 2}"
    ".outer rect{stroke:none}.outer text,.type{fill:#5a6372}.type{text-anchor:end}\n"
    ".c0 rect{fill:#bfe3ff}.c1 rect{fill:#c6efc0}.c2 rect{fill:#ffe3a3}.c3 rect{fill:#e3d0ff}"
    ".c4 rect{fill:#b5f0e6}.c5 rect{fill:#ffd0e6}.c6 rect{fill:#e6ee9c}.c7 rect{fill:#ffd2b8}\n"
    ".miss rect{stroke:#c4161c;stroke-width:2.5;stroke-dasharray:none}"
    ".mark{fill:#c4161c;color:#c4161c;font-weight:700}\n"
    "</style></head><body>\n<h1>What fused, and what did not</h1>\n";

/* What is known of a node, by the id of its first result, for the pair of snapshots being drawn. */
typedef struct node_view {
    bool before, after;
    int colour, row;
} node_view;

typedef struct page {
    const tw_rewriter *rewriter;
    const tw_snapshots *snapshots;
    const tw_report *report;
    tw_arena arena;
    tw_text text;
    int first, end; /* the layer's positions */
    node_view *views;
} page;

static void add_element(page *p, const char *tag, const char *content) {
    tw_text_printf(&p->text, "<%s>", tag);
    tw_text_add_html(&p->text, content, SIZE_MAX);
    tw_text_printf(&p->text, "</%s>", tag);
}

/* The report */

static void add_tallies(page *p, const char *heading,
                        const tw_tally *(*item)(const tw_report *report, int index)) {
    tw_text_printf(&p->text, "<p><b>%s:</b> %s", heading, item(p->report, 0) ? "" : "none");
    for (int i = 0; item(p->report, i); i++) {
        tw_text_printf(&p->text, "%s%d ", i ? ", " : "", item(p->report, i)->count);
        add_element(p, "code", item(p->report, i)->name);
    }
    tw_text_add(&p->text, "</p>\n");
}

static void add_misses(page *p) {
    if (!tw_report_miss(p->report, 0)) {
        tw_text_add(&p->text, "<p><b>Missed:</b> none</p>\n");
        return;
    }
    tw_text_add(&p->text, "<table><tr><th>Miss<th>Times<th>Rule<th>Matched<th>Reason<th>Source\n");
    const tw_miss *miss;
    for (int i = 0; (miss = tw_report_miss(p->report, i)); i++) {
        tw_text_printf(&p->text, "<tr><td class=\"mark\">!%d<td>%d", i + 1, miss->count);
        add_element(p, "td", miss->rule);
        tw_text_add(&p->text, "<td>");
        if (miss->statements) tw_text_printf(&p->text, "%d of %d", miss->matched, miss->statements);
        add_element(p, "td", miss->reason);
        add_element(p, "td", miss->source ? miss->source : "");
        tw_text_add(&p->text, "\n");
    }
    tw_text_add(&p->text, "</table>\n");
}

/* The row of the table that a node's miss has, from 1; or 0. */
static int miss_number(const page *p, const tw_node *node) {
    for (int i = 0; i < p->rewriter->misses.count; i++) {
        const tw_near_miss *near = &p->rewriter->misses.items[i];
        const tw_miss *miss;
        for (int row = 0; near->root == node && (miss = tw_report_miss(p->report, row)); row++)
            if (!strcmp(miss->rule, near->rule) && !strcmp(miss->reason, near->reason) &&
                !strcmp(miss->source ? miss->source : "", near->source ? near->source : ""))
                return row + 1;
    }
    return 0;
}

/* Colours */

static node_view *view_of(const page *p, const tw_node *node) {
    return &p->views[node->result_count ? node->results->id : p->rewriter->graph->value_count];
}

static bool is_shown(const page *p, const tw_node *node) {
    return node->op->family != TW_FAMILY_EDGE && node->provenance.position >= p->first &&
           node->provenance.position < p->end;
}

/* What stands in a value's place after the pass, or NULL if it was absorbed. */
static const tw_value *successor_of(const page *p, const tw_value *value) {
    while (value && !view_of(p, value->node)->after)
        value = value->successor;
    return value;
}

static int colour_of_successor(const page *p, const tw_node *node) {
    for (int i = 0; i < node->result_count; i++) {
        const tw_value *successor = successor_of(p, &node->results[i]);
        for (; successor && view_of(p, successor->node)->colour == PLAIN &&
               !view_of(p, successor->node)->before && tw_is_view(successor->node);)
            successor = tw_operand(successor->node, 0);
        if (successor && view_of(p, successor->node)->colour != PLAIN)
            return view_of(p, successor->node)->colour;
    }
    return PLAIN;
}

/* A formed node gets a colour. One that is gone has that of what replaced it, or else of its user.
 */
static int choose_colours(const page *p, const tw_snapshot *before, const tw_snapshot *after) {
    for (int id = 0; id <= p->rewriter->graph->value_count; id++)
        p->views[id] = (node_view){.colour = PLAIN};
    for (int i = 0; i < before->count; i++)
        view_of(p, before->nodes[i].node)->before = true;
    int formed = 0;
    for (int i = 0; i < after->count; i++) {
        const tw_node *node = after->nodes[i].node;
        node_view *own = view_of(p, node);
        own->after = true;
        if (!own->before &&
            (node->foreign || (node->op->traits & TW_TRAIT_FUSED) || node->provenance.by_user))
            own->colour = (formed += is_shown(p, node)) % COLOURS;
    }
    for (int i = before->count - 1; i >= 0; i--) {
        const tw_node *node = before->nodes[i].node;
        node_view *own = view_of(p, node);
        if (own->after) continue;
        if (colour_of_successor(p, node) != PLAIN) own->colour = colour_of_successor(p, node);
        for (int o = 0; o < node->operand_count; o++) {
            const tw_value *operand = before->nodes[i].operands[o];
            node_view *inner = view_of(p, operand->node);
            if (!inner->after && inner->colour == PLAIN && !successor_of(p, operand))
                inner->colour = own->colour;
        }
    }
    return formed;
}

/* Drawing */

static void add_label(page *p, const struct tw_snapshot_node *entry, bool is_outer) {
    const tw_node *node = entry->node;
    char label[512];
    tw_text text = tw_text_over(label, sizeof label);
    const char *name = node->result_count ? node->results->name : NULL;
    if (is_outer)
        tw_text_printf(&text, "%s (%s)", name ? name : tw_node_name(node),
                       node->op->family == TW_FAMILY_EDGE ? node->op->name : "earlier");
    else
        tw_text_printf(&text, "%s%s%.*s", name ? name : "", name ? " = " : "",
                       (int)tw_plain_length(tw_node_name(node)), tw_node_name(node));
    tw_text_add_html(&p->text, label, LONGEST_LABEL - 16);
}

static void add_tooltip(page *p, const tw_node *node) {
    char call[1024];
    tw_text text = tw_text_over(call, sizeof call);
    tw_text_printf(&text, "%s(", tw_node_name(node));
    for (int i = 0; i < node->arg_count; i++)
        tw_text_printf(&text, "%s%s", i ? ", " : "", tw_show_arg(node->args[i]).text);
    tw_text_add(&text, ")");
    if (node->provenance.maker) tw_text_printf(&text, " by %s", node->provenance.maker);
    if (node->provenance.stream) tw_text_printf(&text, " on %s", node->provenance.stream);
    if (node->source) tw_text_printf(&text, " at %s", node->source);
    add_element(p, "title", call);
}

static void draw_node(page *p, const struct tw_snapshot_node *entry, bool is_outer) {
    const tw_node *node = entry->node;
    const node_view *own = view_of(p, node);
    const int y = (own->row - 1) * ROW + 2, miss = is_outer ? 0 : miss_number(p, node);
    tw_text_printf(&p->text, "<g class=\"%s", miss ? "miss " : "");
    if (!is_outer && own->colour != PLAIN)
        tw_text_printf(&p->text, "c%d", own->colour);
    else
        tw_text_add(&p->text, is_outer ? "outer" : own->before != own->after ? "changed" : "");
    tw_text_add(&p->text, "\">");
    add_tooltip(p, node);
    tw_text_printf(&p->text,
                   "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" rx=\"4\"/>"
                   "<text x=\"%d\" y=\"%d\">",
                   LEFT, y, WIDTH, BOX, LEFT + 8, y + 15);
    add_label(p, entry, is_outer);
    tw_text_printf(&p->text, "</text><text class=\"type\" x=\"%d\" y=\"%d\">", LEFT + WIDTH - 8,
                   y + 15);
    if (node->result_count) tw_text_add_html(&p->text, tw_show_type(&node->results->type).text, 28);
    tw_text_add(&p->text, "</text>");
    if (miss)
        tw_text_printf(&p->text, "<text class=\"mark\" x=\"%d\" y=\"%d\">!%d</text>",
                       LEFT + WIDTH + 6, y + 15, miss);
    tw_text_add(&p->text, "</g>\n");
}

static void draw_edge(page *p, int from_row, int to_row) {
    const int top = from_row * ROW - ROW / 2 + 4, bottom = to_row * ROW - ROW / 2 - 4;
    const int span = to_row - from_row, reach = LEFT - (span < 24 ? 8 + 5 * span : 130);
    tw_text_printf(&p->text, "<path d=\"M%d %dC%d %d %d %d %d %dm-5-3l5 3-5 3\"/>", LEFT, top,
                   reach, top, reach, bottom, LEFT, bottom);
}

/* A row for each node of the layer, and above it for each operand that comes from outside. */
static void draw_snapshot(page *p, const tw_snapshot *snapshot, const char *caption) {
    TW_VECTOR(struct tw_snapshot_node) rows = {0};
    for (int i = 0; i < snapshot->count; i++)
        view_of(p, snapshot->nodes[i].node)->row = 0;
    for (int i = 0; i < snapshot->count; i++) {
        const struct tw_snapshot_node *entry = &snapshot->nodes[i];
        if (!is_shown(p, entry->node)) continue;
        for (int o = 0; o < entry->node->operand_count; o++) {
            const tw_node *producer = entry->operands[o]->node;
            if (view_of(p, producer)->row == 0)
                view_of(p, producer)->row =
                    1 + TW_PUSH(&p->arena, rows, ((struct tw_snapshot_node){producer, NULL}));
        }
        TW_PUSH(&p->arena, rows, *entry);
        view_of(p, entry->node)->row = rows.count;
    }
    tw_text_printf(&p->text,
                   "<figure><figcaption>%s: %d nodes in the whole graph</figcaption>"
                   "<svg viewBox=\"0 0 %d %d\">\n",
                   caption, snapshot->count, LEFT + WIDTH + 36, rows.count * ROW + 2);
    for (int row = 1; row <= rows.count; row++) {
        const struct tw_snapshot_node *entry = &rows.items[row - 1];
        view_of(p, entry->node)->row = row; /* nodes without results share one */
        for (int o = 0; entry->operands && o < entry->node->operand_count; o++)
            draw_edge(p, view_of(p, entry->operands[o]->node)->row, row);
        draw_node(p, entry, !entry->operands);
    }
    tw_text_add(&p->text, "</svg></figure>\n");
}

static void draw_pass(page *p, const tw_snapshot *before, const tw_snapshot *after, bool is_last) {
    int formed = choose_colours(p, before, after);
    tw_text_printf(&p->text, "<details%s><summary>", is_last ? " open" : "");
    tw_text_add_html(&p->text, after->pass ? after->pass : "No pass changed the graph", SIZE_MAX);
    tw_text_printf(&p->text, " <span>%d to %d nodes; %d formed in this layer</span></summary>",
                   before->count, after->count, formed);
    tw_text_add(&p->text, "<div class=\"pair\">\n");
    draw_snapshot(p, before, "Before");
    draw_snapshot(p, after, "After");
    tw_text_add(&p->text, "</div></details>\n");
}

static bool write_page(void *context) {
    page *p = context;
    const tw_rewriter *rewriter = p->rewriter;
    const tw_snapshot *snapshots = p->snapshots->items;
    const int count = p->snapshots->count;
    p->views = TW_NEW(&p->arena, node_view, rewriter->graph->value_count + 1);
    tw_find_layer(&p->arena, snapshots,
                  rewriter->misses.count ? rewriter->misses.items->root->provenance.position : -1,
                  &p->first, &p->end);
    tw_text_add(&p->text, HEAD);
    add_tallies(p, "Formed", tw_report_formed);
    add_tallies(p, "Left to the host", tw_report_fallback);
    add_misses(p);
    tw_text_add(&p->text,
                "<h2>One layer, pass by pass</h2>\n<p class=\"note\">A colour joins the nodes that "
                "fused to the one that they became. Grey nodes changed in another way, and a red "
                "outline marks a miss. Point at a node for its arguments and its source.</p>\n");
    for (int i = count > 1; i < count; i++)
        draw_pass(p, &snapshots[i > 0 ? i - 1 : 0], &snapshots[i], i == count - 1);
    tw_text_add(&p->text, "</body></html>\n");
    return true;
}

char *tw_page_of(const tw_rewriter *rewriter, const tw_snapshots *snapshots,
                 const tw_report *report, tw_error *error) {
    page p = {.rewriter = rewriter, .snapshots = snapshots, .report = report};
    if (!tw_arena_try(&p.arena, write_page, &p, error)) p.text.failed = true;
    tw_arena_free(&p.arena);
    return tw_text_finish(&p.text, error);
}

/* Of a program */

typedef struct recording {
    tw_pipeline_job job;
    tw_snapshots snapshots;
} recording;

static void add_snapshot(void *context, const char *pass) {
    recording *recorded = context;
    tw_snapshots_add(&recorded->snapshots, recorded->job.rewriter->graph, pass);
}

static bool run_recorded(void *context) {
    add_snapshot(context, NULL);
    return tw_pipeline_run(&((recording *)context)->job);
}

char *tw_program_html(tw_program *program, int64_t tokens, tw_error *error) {
    if (!tw_engine_lock(program->engine, error)) return NULL;
    tw_rewriter rewriter = {
        .graph = tw_graph_parse(program->text, strlen(program->text), "(graph)", error),
        .tokens = program->ranges->starts[tw_token_range(program->ranges, tokens)],
        .error = error};
    recording recorded = {.job = {.pipeline = program->pipeline,
                                  .rewriter = &rewriter,
                                  .calibration = tw_program_calibration(program),
                                  .shard = program->sharded ? 0 : -1}};
    rewriter.supervisor = (tw_supervisor){&recorded, .after_pass = add_snapshot};
    bool ran =
        rewriter.graph && tw_arena_try(&rewriter.graph->arena, run_recorded, &recorded, error);
    tw_engine_unlock(program->engine);
    tw_report *report = ran ? tw_report_of(&rewriter, 0, true, error) : NULL;
    char *html = report ? tw_page_of(&rewriter, &recorded.snapshots, report, error) : NULL;
    tw_report_free(report);
    tw_graph_free(rewriter.graph);
    return html;
}
