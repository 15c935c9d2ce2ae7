/* tensorweld emit. */
#include "cli/cli.h"

bool command_emit(invocation *call, tw_error *error) {
    const bool is_file = is_rule_file(call->graph_path);
    if (is_file) call->options[call->option_count++] = (tw_option){"rules", call->graph_path};
    tw_engine *engine = tw_engine_create(call->options, call->option_count, error);
    /* The last definition of a file is its own, since each calls only those above it. */
    const char *what = engine && is_file ? tw_last_defined(engine) : call->graph_path;
    if (!what) fail(error, TW_ERROR_INPUT, "%s defines no operator", call->graph_path);
    char *text = error->status ? NULL : tw_emit_triton(engine, what, call->name, error);
    tw_engine_free(engine);
    return call->output_path ? output_text(call->output_path, text, error)
                             : print_and_free(text, false);
}
