/* tensorweld check: of a rule file, of the built-in rules, or of a graph. */
#include <stdio.h>
#include <string.h>

#include "cli/workload.h"

bool is_rule_file(const char *path) {
    const char *ending = strrchr(path, '.');
    if (ending && !strcmp(ending, ".rules")) return true;
    FILE *file = fopen(path, "r");
    char line[256], first[16] = "", second[16] = "";
    for (bool starts = true; file && !*first && fgets(line, sizeof line, file);
         starts = strchr(line, '\n'))
        if (!starts || sscanf(line, " %15[^# \t\r\n] %15s", first, second) < 1) *first = '\0';
    if (file) fclose(file);
    return !strcmp(first, "rule") || !strcmp(first, "pass") || !strcmp(first, "for") ||
           !strcmp(first, "table") || !strcmp(first, "define") || !strcmp(second, "rules");
}

static tw_check *check_rules(invocation *call, tw_error *error) {
    if (!call->check.builtin)
        call->options[call->option_count++] = (tw_option){"rules", call->graph_path};
    tw_engine *engine = tw_engine_create(call->options, call->option_count, error);
    tw_check *check =
        engine ? (call->prove ? tw_prove_rules : tw_check_rules)(engine, &call->check, error)
               : NULL;
    tw_engine_free(engine);
    return check;
}

static tw_check *check_graph(const invocation *call, tw_error *error) {
    compiled graph;
    workload work = {0};
    tw_check *check = NULL;
    if (open_graph(call, &graph, error) && workload_prepare(&work, &graph, error))
        check = tw_check_graph(graph.engine, graph.graph, work.inputs, work.input_count,
                               &call->check, error);
    workload_free(&work);
    close_graph(&graph);
    return check;
}

bool command_check(invocation *call, tw_error *error) {
    call->check.builtin = !strcmp(call->graph_path, "builtin");
    const bool has_rules = call->check.builtin || is_rule_file(call->graph_path);
    if (call->prove && !has_rules)
        return fail(error, TW_ERROR_OPTION, "--prove takes a rule file or builtin, not a graph");
    tw_check *check = has_rules ? check_rules(call, error) : check_graph(call, error);
    char *text = check ? (call->json ? tw_check_json : tw_check_text)(check, error) : NULL;
    int counts[TW_PROVED + 1] = {0};
    for (int i = 0; text && tw_check_finding(check, i); i++)
        counts[tw_check_finding(check, i)->verdict]++;
    tw_check_free(check);
    if (!print_and_free(text, call->json)) return false;
    fflush(stdout);
    if (counts[TW_REFUTED]) return fail(error, TW_ERROR_INPUT, "the check failed");
    return !counts[TW_UNCHECKED] || fail(error, TW_ERROR_INPUT, "not everything could be checked");
}
