/* Reading a command's words into an invocation. A flag that the command does not have is one of the
 * compiler's options, which the engine checks. Dashes and underscores within a name are alike. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

enum { OPERAND = 1 /* getopt_long's code for a word that is no flag */ };

typedef enum flag_kind {
    SWITCH,
    STRING,
    INT,
    INT64,
    DOUBLE,
    PATHS,   /* this and those below add to a list */
    SYMBOLS, /* NAME=VALUE */
    COUNTS,  /* this and those below are split at commas */
    NAMES,
    NAMES_OR_PATH,
} flag_kind;

typedef struct flag {
    const char *name, *commands;
    flag_kind kind;
    void *target;
    int *length;       /* of a list */
    const char *takes; /* in words, for a message */
    int64_t least, most;
} flag;

/* Values */

static bool parse_count(const flag *f, const char *text, int64_t *count) {
    char *end;
    errno = 0;
    *count = strtoll(text, &end, 10);
    return end != text && !*end && errno == 0 && *count >= f->least && *count <= f->most;
}

static bool take_value(const flag *f, char *value) {
    const int at = f->length ? (*f->length)++ : 0;
    int64_t count = 0;
    char *rest = strchr(value, '=');
    switch (f->kind) {
    case INT:
        if (!parse_count(f, value, &count)) return false;
        *(int *)f->target = (int)count;
        return true;
    case INT64:
    case COUNTS: return parse_count(f, value, (int64_t *)f->target + at);
    case DOUBLE: *(double *)f->target = strtod(value, &rest); return rest > value && !*rest;
    case SYMBOLS:
        if (!rest || !parse_count(f, rest + 1, &count)) return false;
        ((tw_symbol_value *)f->target)[at] = (tw_symbol_value){strsep(&value, "="), count};
        return true;
    default:
        ((const char **)f->target)[at] = value + (f->kind >= NAMES ? strspn(value, " ") : 0);
        return true;
    }
}

static bool take_values(const flag *f, char *list, tw_error *error) {
    const bool is_whole = f->kind < COUNTS || (f->kind == NAMES_OR_PATH && access(list, F_OK) == 0);
    for (char *value; (value = strsep(&list, is_whole ? "" : ","));) {
        if (f->length && *f->length == MAX_ARGUMENTS)
            return fail(error, TW_ERROR_OPTION, "--%s takes at most %d values", f->name,
                        MAX_ARGUMENTS);
        if (!take_value(f, value))
            return fail(error, TW_ERROR_OPTION, "--%s takes %s, not '%s'", f->name, f->takes,
                        value);
    }
    return true;
}

/* Flags */

static void replace_all(char *text, char old, char replacement) {
    while ((text = strchr(text, old)))
        *text = replacement;
}

/* The command's flag of that name, or any command's switch. Its target is NULL if there is none. */
static flag find_flag(invocation *call, const char *name) {
    sweep *s = &call->sweep;
    deploying *d = &call->deploying;
    const char *const count = "a count from 1";
    const char *const from_one = "counts from 1, such as 2 or 2,4,8";
    const flag flags[] = {
        {"json", "explain check bench estimate suggest plan", SWITCH, .target = &call->json},
        {"csv", "estimate", SWITCH, .target = &call->csv},
        {"profile", "bench", SWITCH, .target = &call->profile},
        {"prove", "check", SWITCH, .target = &call->prove},
        {"size", "opt explain run check bench estimate suggest", SYMBOLS, call->sizes,
         &call->size_count, "NAME=VALUE, where the value is a count", 0, INT64_MAX},
        {"tokens", "opt explain bench", COUNTS, call->tokens, &call->token_count,
         "counts such as 1,512", 0, INT64_MAX},
        {"print-after", "opt", STRING, .target = (void *)&call->print_after},
        {"html", "explain plan", STRING, .target = (void *)&call->html},
        {"input", "run", PATHS, (void *)call->input_paths, .length = &call->input_count},
        {"output", "run calibrate emit suggest", STRING, .target = (void *)&call->output_path},
        {"name", "emit", STRING, .target = (void *)&call->name},
        {"rule", "check", STRING, .target = (void *)&call->check.rule},
        {"trials", "check", INT, &call->check.trials, NULL, "1 to 1000000", 1, 1000000},
        {"seed", "check", INT64, &call->check.seed, NULL, "a whole number", 0, INT64_MAX},
        {"tolerance", "check", DOUBLE, &call->check.tolerance, .takes = "a number"},
        {"runs", "bench", INT, &call->runs, NULL, "1 to 1000000", 1, 1000000},
        {"context", "bench", INT64, &call->context, NULL, "a count", 0, INT32_MAX},
        {"quantize", "estimate suggest plan", NAMES, (void *)s->schemes,
         .length = &s->lengths[BY_SCHEME]},
        {"device", "estimate suggest plan", NAMES_OR_PATH, (void *)s->device_names,
         .length = &s->lengths[BY_DEVICE]},
        {"tp", "estimate suggest", COUNTS, s->counts[BY_TP], &s->lengths[BY_TP], from_one, 1,
         INT32_MAX},
        {"batch", "estimate suggest", COUNTS, s->counts[BY_BATCH], &s->lengths[BY_BATCH], from_one,
         1, INT32_MAX},
        {"tokens", "estimate suggest", COUNTS, s->counts[BY_TOKENS], &s->lengths[BY_TOKENS],
         from_one, 1, INT32_MAX},
        {"context", "estimate suggest", COUNTS, s->counts[BY_CONTEXT], &s->lengths[BY_CONTEXT],
         "counts from 0, such as 2 or 2,4,8", 0, INT32_MAX},
        {"host-ms", "estimate", DOUBLE, &s->common.host_ms, .takes = "milliseconds"},
        {"ranks-per-host", "estimate suggest", INT, &s->common.ranks_per_host, NULL,
         "a count from 1", 1, INT16_MAX},
        {"trace", "estimate", STRING, .target = (void *)&s->trace_path},
        {"engine", "estimate plan", STRING, .target = (void *)&d->engine_name},
        {"kv-cache", "estimate plan", STRING, .target = (void *)&d->split.kv_cache},
        {"dp", "estimate", INT, &d->split.dp, NULL, count, 1, INT32_MAX},
        {"ep", "estimate", INT, &d->split.ep, NULL, count, 1, INT32_MAX},
        {"pp", "estimate", INT, &d->split.pp, NULL, count, 1, INT32_MAX},
        {"prefill-tp", "estimate", INT, &d->split.prefill_tp, NULL, count, 1, INT32_MAX},
        {"draft-tokens", "estimate plan", INT, &d->split.draft_tokens, NULL, count, 1, INT32_MAX},
        {"acceptance", "estimate plan", DOUBLE, &d->split.acceptance, .takes = "a share"},
        {"prompt-tokens", "estimate plan", INT64, &d->load.prompt_tokens, NULL, count, 1,
         INT32_MAX},
        {"output-tokens", "estimate plan", INT64, &d->load.output_tokens, NULL, count, 1,
         INT32_MAX},
        {"concurrency", "estimate", INT64, &d->load.concurrency, NULL, count, 1, INT32_MAX},
        {"rate", "estimate", DOUBLE, &d->load.rate, .takes = "requests a second"},
        {"devices", "plan", INT, &d->goal.most_devices, NULL, count, 1, INT32_MAX},
        {"ttft-ms", "plan", DOUBLE, &d->goal.ttft_ms, .takes = "milliseconds"},
        {"tpot-ms", "plan", DOUBLE, &d->goal.tpot_ms, .takes = "milliseconds"},
    };
    for (const flag *f = flags; f < flags + sizeof flags / sizeof *flags; f++)
        if (!strcmp(f->name, name) && (f->kind == SWITCH || strstr(f->commands, call->command)))
            return *f;
    return (flag){.kind = STRING};
}

/* `value` is NULL if there is none. */
static bool take_flag(invocation *call, char *name, char *value, tw_error *error) {
    replace_all(name, '_', '-');
    const flag f = find_flag(call, name);
    replace_all(name, '-', '_');
    if (f.kind == SWITCH) {
        *(bool *)f.target = !value && strstr(f.commands, call->command);
        return *(bool *)f.target || fail(error, TW_ERROR_OPTION, "%s does not take --%s%s",
                                         call->command, name, value ? " with a value" : "");
    }
    if (!value) return fail(error, TW_ERROR_OPTION, "--%s is unknown, or lacks its value", name);
    if (f.target) return take_values(&f, value, error);
    call->options[call->option_count++] = (tw_option){name, value};
    return true;
}

static bool take_graph(invocation *call, bool has_graph, const char *word, tw_error *error) {
    if (!has_graph)
        return fail(error, TW_ERROR_OPTION, "%s takes only flags, not '%s'", call->command, word);
    if (call->graph_path)
        return fail(error, TW_ERROR_OPTION, "one graph at a time: '%s' is a second", word);
    call->graph_path = word;
    return true;
}

bool read_flags(int count, char **words, bool has_graph, invocation *call, tw_error *error) {
    *call = (invocation){.command = words[0], .context = -1};
    /* getopt_long would take --rule for --rules, and cannot know the compiler's options. So its
     * table has the names as this line spells them, and each matches only itself. */
    char names[MAX_ARGUMENTS][64];
    struct option table[MAX_ARGUMENTS] = {0};
    for (int i = 1, rows = 0; i < count; i++) {
        if (sscanf(words[i], "--%63[^=]", names[i]) != 1) continue;
        const bool is_switch = find_flag(call, names[i]).kind == SWITCH;
        table[rows++] =
            (struct option){names[i], .has_arg = is_switch ? optional_argument : required_argument};
    }
    optind = 0;
    for (int at = 1, found; (found = getopt_long(count, words, "-:o:", table, NULL)) != -1;
         at = optind) {
        char *name = words[at] + (found == OPERAND ? 0 : 2);
        if (found == 'o' && find_flag(call, "output").target) {
            call->output_path = optarg;
            continue;
        }
        if (found == ':' && words[at][1] == 'o')
            return fail(error, TW_ERROR_OPTION, "-o lacks its value");
        if (found == '?' || found == 'o')
            return fail(error, TW_ERROR_OPTION, "unknown flag '%s'", words[at]);
        if (found == OPERAND
                ? !take_graph(call, has_graph, optarg, error)
                : !take_flag(call, strsep(&name, "="), found == ':' ? NULL : optarg, error))
            return false;
    }
    for (; optind < count; optind++) /* those after "--" */
        if (!take_graph(call, has_graph, words[optind], error)) return false;
    return call->graph_path || !has_graph ||
           fail(error, TW_ERROR_OPTION, "%s needs %s", call->command,
                strcmp(call->command, "emit") ? "a graph" : "an operator or a rule file");
}
