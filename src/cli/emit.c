/* tensorweld emit. */
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

static const char MARK[] = "{\"operator\": \"";

/* The last definition of a file is its own, since each calls only those above it. */
static char *last_defined(const tw_engine *engine, const char *path, tw_error *error) {
    char *json = tw_definitions_json(engine, error);
    const char *line = json ? strrchr(json, '\n') : NULL,
               *name = json ? strstr(line ? line : json, MARK) : NULL;
    if (!name) {
        if (json) fail(error, TW_ERROR_INPUT, "%s defines no operator", path);
        free(json);
        return NULL;
    }
    name += strlen(MARK);
    const size_t length = strcspn(name, "\"");
    memmove(json, name, length);
    json[length] = '\0';
    return json;
}

bool command_emit(invocation *call, tw_error *error) {
    const bool is_file = is_rule_file(call->graph_path);
    if (is_file) call->options[call->option_count++] = (tw_option){"rules", call->graph_path};
    tw_engine *engine = tw_engine_create(call->options, call->option_count, error);
    char *defined = engine && is_file ? last_defined(engine, call->graph_path, error) : NULL;
    char *text = error->status ? NULL
                               : tw_emit_triton(engine, is_file ? defined : call->graph_path,
                                                call->name, error);
    free(defined);
    tw_engine_free(engine);
    return call->output_path ? output_text(call->output_path, text, error)
                             : print_and_free(text, false);
}
