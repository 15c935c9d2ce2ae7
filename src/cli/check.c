/* tensorweld check, and explain's page. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/output_file.h"
#include "cli/workload.h"

bool write_page(const compiled *graph, int64_t tokens, const char *path, tw_error *error) {
    char *html = tw_program_html(graph->program, tokens, error);
    bool written = html && output_text(path, html, error);
    free(html);
    return written;
}

/* Takes the check's own flags out of the compiler's options. */
static bool take_settings(invocation *call, tw_check_settings *settings, tw_error *error) {
    int kept = 0;
    for (int i = 0; i < call->option_count; i++) {
        const tw_option option = call->options[i];
        const bool is_trials = !strcmp(option.key, "trials"), is_seed = !strcmp(option.key, "seed");
        int64_t count = 0;
        char *end = NULL;
        if ((is_trials || is_seed) &&
            (!parse_count(option.value, &count) || (is_trials && (count < 1 || count > 1000000))))
            return fail(error, TW_ERROR_OPTION, "--%s takes %s, not '%s'", option.key,
                        is_trials ? "1 to 1000000" : "a whole number", option.value);
        if (is_trials)
            settings->trials = (int)count;
        else if (is_seed)
            settings->seed = (uint64_t)count;
        else if (!strcmp(option.key, "rule"))
            settings->rule = option.value;
        else if (!strcmp(option.key, "tolerance"))
            settings->tolerance = strtod(option.value, &end);
        else
            call->options[kept++] = option;
        if (end && (*end || end == option.value))
            return fail(error, TW_ERROR_OPTION, "--tolerance takes a number, not '%s'",
                        option.value);
    }
    call->option_count = kept;
    return true;
}

/* By its first word, so that a rule file may have any name. */
static bool is_rule_file(const char *path) {
    const char *ending = strrchr(path, '.');
    if (ending && !strcmp(ending, ".rules")) return true;
    FILE *file = fopen(path, "r");
    char line[256], first[16] = "", second[16] = "";
    for (bool starts = true; file && !*first && fgets(line, sizeof line, file);
         starts = strchr(line, '\n'))
        if (!starts || sscanf(line, " %15[^# \t\r\n] %15s", first, second) < 1) *first = '\0';
    if (file) fclose(file);
    return !strcmp(first, "rule") || !strcmp(first, "pass") || !strcmp(second, "rules");
}

static tw_check *check_rules(invocation *call, const tw_check_settings *settings, tw_error *error) {
    if (!settings->builtin)
        call->options[call->option_count++] = (tw_option){"rules", call->graph_path};
    tw_engine *engine = tw_engine_create(call->options, call->option_count, error);
    tw_check *check = engine ? tw_check_rules(engine, settings, error) : NULL;
    tw_engine_free(engine);
    return check;
}

static tw_check *check_graph(const invocation *call, const tw_check_settings *settings,
                             tw_error *error) {
    compiled graph;
    workload work = {0};
    tw_check *check = NULL;
    if (open_graph(call, &graph, error) && workload_prepare(&work, &graph, error))
        check = tw_check_graph(graph.engine, graph.graph, work.inputs, work.input_count, settings,
                               error);
    workload_free(&work);
    close_graph(&graph);
    return check;
}

bool command_check(invocation *call, tw_error *error) {
    tw_check_settings settings = {.builtin = !strcmp(call->graph_path, "builtin")};
    if (!take_settings(call, &settings, error)) return false;
    tw_check *check = settings.builtin || is_rule_file(call->graph_path)
                          ? check_rules(call, &settings, error)
                          : check_graph(call, &settings, error);
    char *text = check ? (call->json ? tw_check_json : tw_check_text)(check, error) : NULL;
    int counts[TW_UNCHECKED + 1] = {0};
    for (int i = 0; text && tw_check_finding(check, i); i++)
        counts[tw_check_finding(check, i)->verdict]++;
    tw_check_free(check);
    if (!text) return false;
    printf("%s%s", text, call->json ? "\n" : "");
    fflush(stdout);
    free(text);
    if (counts[TW_REFUTED]) return fail(error, TW_ERROR_INPUT, "the check failed");
    return !counts[TW_UNCHECKED] || fail(error, TW_ERROR_INPUT, "not everything could be checked");
}
