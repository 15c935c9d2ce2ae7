/* A step's timeline. Times are rounded to whole nanoseconds, as viewers keep them, so that
 * neighbours in a lane never seem to overlap. */
#include <math.h>

#include "cost/step.h"

enum { COMPUTE_LANE = 1, COMMUNICATION_LANE, HOST_LANE };

static const char *const LANES[] = {
    [COMPUTE_LANE] = "compute", [COMMUNICATION_LANE] = "communication", [HOST_LANE] = "host"};

static void add_label(tw_text *text, const char *kind, int lane, const char *name) {
    tw_text_printf(text, "{\"name\": \"%s\", \"ph\": \"M\", \"pid\": 1, \"tid\": %d, ", kind, lane);
    tw_text_add(text, "\"args\": {\"name\": ");
    tw_text_add_quoted(text, name);
    tw_text_add(text, "}}");
}

/* Up to its arguments. */
static void open_slice(tw_text *text, const char *name, int lane, double start, double end) {
    const double first = round(start * 1e9), last = round(end * 1e9);
    tw_text_add(text, ",\n{\"name\": ");
    tw_text_add_quoted(text, name);
    tw_text_printf(text, ", \"cat\": \"%s\", \"ph\": \"X\", \"pid\": 1, \"tid\": %d, \"ts\": ",
                   LANES[lane], lane);
    tw_text_add_float(text, first / 1e3);
    tw_text_add(text, ", \"dur\": ");
    tw_text_add_float(text, (last - first) / 1e3);
    tw_text_add(text, ", \"args\": {");
}

static void add_node(tw_text *text, const tw_node *node, const tw_timing *timing, int lane,
                     double start, double end) {
    open_slice(text, tw_node_name(node), lane, start, end);
    tw_text_printf(text, "\"bound\": \"%s\", \"ops\": %.0f, \"bytes\": %.0f",
                   tw_bound_name(tw_main_bound(timing->by)), timing->ops, timing->bytes);
    if (node->source) {
        tw_text_add(text, ", \"source\": ");
        tw_text_add_quoted(text, node->source);
    }
    tw_text_add(text, "}}");
}

bool tw_write_trace(tw_text *text, const tw_graph *graph, const tw_scenario *scenario,
                    double host_seconds, tw_error *error) {
    tw_timer timer;
    double now = 0;
    if (!tw_timer_start(&timer, graph, scenario, error)) return false;
    tw_text_add(text, "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n");
    add_label(text, "process_name", 0, scenario->device->name);
    for (int lane = COMPUTE_LANE; lane <= HOST_LANE - (host_seconds == 0); lane++) {
        tw_text_add(text, ",\n");
        add_label(text, "thread_name", lane, LANES[lane]);
    }
    if (host_seconds > 0) {
        open_slice(text, "issue the step", HOST_LANE, 0, host_seconds);
        tw_text_add(text, "}}");
    }
    TW_FOR_NODES (node, graph) {
        tw_timing t;
        if (!tw_time_node(&timer, node, &t, error)) return false;
        const double end = now + t.seconds;
        if (t.busy > 0) add_node(text, node, &t, COMPUTE_LANE, now, now + t.busy);
        if (t.transfer > 0) add_node(text, node, &t, COMMUNICATION_LANE, end - t.transfer, end);
        now = end;
    }
    tw_text_add(text, "\n]}\n");
    return true;
}
