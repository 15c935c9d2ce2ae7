/* The guards of an exported program, as those of its graph. None that may matter is dropped. */
#include <inttypes.h>

#include "import/pt2/reader.h"

void tw_add_guard(tw_reader *r, tw_size holds, const char *format, ...) {
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf((tw_text[]){tw_text_over(text, sizeof text)}, format, arguments);
    va_end(arguments);
    tw_graph *graph = r->model->graph;
    if (!tw_size_is_valid(holds))
        (void)tw_unsupported(r, "tensorweld cannot check that %s", text);
    else if (!tw_size_is(holds, 1))
        TW_PUSH(&graph->arena, graph->guards, ((tw_size_guard){holds, tw_keep_text(r, text)}));
}

/* Whatever a guard says, it held for the sizes that the program was traced with. */
static void keep_to_traced_sizes(tw_reader *r, const char *guard) {
    tw_sizes *sizes = &r->model->graph->sizes;
    if (r->is_kept_to_traced_sizes) return;
    r->is_kept_to_traced_sizes = true;
    for (int i = 0; i < sizes->symbols.count; i++) {
        const tw_symbol symbol = sizes->symbols.items[i];
        const int64_t traced = r->traced_sizes.items[i];
        if (traced < 0) (void)tw_unsupported(r, "tensorweld cannot read the guard '%.200s'", guard);
        tw_add_guard(r, tw_size_same(sizes, symbol.size, tw_size_of(traced)),
                     "%s == %" PRId64 " (as traced: tensorweld cannot read the guard '%.200s')",
                     symbol.name, traced, guard);
    }
}

void tw_read_guard(tw_reader *r, const char *text) {
    tw_size holds;
    if (tw_try_expression(r, text, &holds))
        tw_add_guard(r, holds, "%s", text);
    else if (r->unknown_symbol)
        (void)tw_unsupported(r, "tensorweld cannot check '%.200s', since %s depends on data", text,
                             r->unknown_symbol);
    else if (!strstr(text, ".stride()[") && !strstr(text, ".storage_offset()")) /* no layout here */
        keep_to_traced_sizes(r, text);
}
