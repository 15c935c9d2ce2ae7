/* The command line: its words, its help and its exit status. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/mpi.h"

typedef struct command {
    const char *name;
    bool (*run)(invocation *call, tw_error *error);
    const char *flags; /* besides the compiler's options, each between spaces */
    const char *summary, *help;
    const char *own_flags; /* like `flags`, but the command reads them itself; may be NULL */
    bool has_no_graph;
} command;

static const command COMMANDS[] = {
    {"opt", command_opt, .flags = " print_after tokens size ", "print the rewritten graph",
     "  --print-after PASS  print the graph as it stands after that pass\n"
     "  --tokens N          rewrite for the range that holds N tokens\n"
     "\nexample:\n  tensorweld opt model.pt2 --print-after recognise\n"},
    {"explain", command_explain, .flags = " json html tokens size ",
     "say what fused, what nearly did and why not",
     "  --json              print one JSON object\n"
     "  --html FILE         also write a page that shows a layer before and after each pass\n"
     "  --tokens N          rewrite for the range that holds N tokens\n"
     "\nexample:\n  tensorweld explain model.pt2 --disable muls_add\n"},
    {"run", command_run, .flags = " input output size ",
     "run the graph once, on tensors from files",
     "  --input FILE        safetensors that are named as the graph's inputs; may be repeated.\n"
     "                      An exported decoder needs only input_ids.\n"
     "  --output FILE       write the outputs, and the inputs that the graph changed, as\n"
     "                      safetensors (default: print the first values of each)\n"
     "\nexample:\n  tensorweld run model.pt2 --input in.safetensors --output out.safetensors\n"},
    {"check", command_check, .flags = " json size ",
     "run both sides of each rewrite, and print a counterexample if they differ",
     "  --json              print one JSON object\n"
     "  --tolerance X       a further allowed error, relative to a result's largest value\n"
     "\nIn GRAPH's place, a rule file or the word builtin checks rules, on generated inputs:\n"
     "  --rule NAME         only this one\n"
     "  --trials N          cases for each rule (default: 48)\n"
     "  --seed N            other cases\n"
     "\nexamples:\n  tensorweld check mine.rules\n  tensorweld check model.tw --rules "
     "mine.rules\n"},
    {"bench", command_bench, .flags = " json tokens size runs context profile ",
     "check the fused graph against the unfused one on seeded inputs, and time both",
     "  --json              print one JSON object\n"
     "  --tokens N,...      the token counts to run (default: the graph's example, and 1)\n"
     "  --runs N            timed runs of each, taken in turns (default: about 2 s of them)\n"
     "  --context N         tokens in a decoder's cache (default: 0 in prefill, 128 in decode)\n"
     "  --profile           add the time by operator, and its share of this machine's limit\n"
     "\nexamples:\n  tensorweld bench model.pt2 --quantize w8a8 --profile\n"
     "  tensorweld bench model.tw --tokens 1,512 --size capacity=1024\n"},
    {"estimate", command_estimate, " json csv size ",
     "estimate a step's time and memory on a device, or rank a sweep of cases",
     "  --device NAME       such as a100-80gb or atlas-a2-376t, or a file (default: host)\n"
     "  --batch N           sequences (default: the graph's example)\n"
     "  --tokens N          new tokens of each sequence (default: the graph's example)\n"
     "  --context N         tokens of each that are already cached (default: 0)\n"
     "  --host-ms X         the serving software's time to issue a step (default: 0)\n"
     "  --ranks-per-host N  default: as many as a host has devices\n"
     "  --trace FILE        also write the step's timeline, which Perfetto opens\n"
     "  --json, --csv       print one JSON object, or a row for each case\n"
     "\nLists in --device, --tp, --quantize, --batch, --tokens and --context sweep.\n"
     "\nexamples:\n"
     "  tensorweld estimate model.pt2 --device h100-80gb --tp 2 --tokens 1 --context 4096\n"
     "  tensorweld estimate model.pt2 --device a100-80gb --tp 1,2,4 --quantize none,w8a8\n",
     .own_flags = " device tp quantize batch tokens context host_ms ranks_per_host trace "},
    {"calibrate", command_calibrate, " output ",
     "measure this machine, as the device 'host' of estimate",
     "  --threads N         default: the processors that this process may use\n"
     "  --output FILE       default: tensorweld/devices/host.device, in $XDG_CONFIG_HOME\n"
     "                      or else in ~/.config\n"
     "\nexample:\n  tensorweld calibrate --threads 8\n",
     .has_no_graph = true},
};

enum { COMMAND_COUNT = sizeof COMMANDS / sizeof *COMMANDS };

static const char SHARED_HELP[] =
    "  --size NAME=VALUE   the value of one of the graph's symbols\n"
    "  --threads N         default: the processors that this process may use\n"
    "  --tp N              tensor-parallel ranks: groups of the threads, or mpirun's processes\n"
    "  --quantize SCHEME   w8a16, w8a8, w8a8_static, fp8, w4a16, w4a8, mxfp4 or mxfp4a16\n"
    "  --rules FILE        add the rules of a file\n"
    "  --disable NAME,...  switch off passes or rules\n"
    "  --OPTION VALUE      any other of the compiler's options, such as --fuse false\n";

static void print_usage(FILE *stream) {
    fputs("usage: tensorweld COMMAND GRAPH [flags]\n"
          "       tensorweld generate MODEL PROMPT [flags]\n"
          "       tensorweld export MODEL -o FILE.pt2 [flags]\n"
          "       tensorweld calibrate [flags]\n\ncommands:\n"
          "  generate  stream a model's answer (needs the Python package)\n"
          "  export    write a model as a .pt2 file (needs the Python package)\n",
          stream);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(stream, "  %-9s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nGRAPH is a .pt2 file, a file of IR text or, with the Python package, a MODEL: a\n"
          "hub name or a folder. See also 'tensorweld COMMAND --help',\n"
          "'tensorweld --operators' and 'tensorweld --version'.\n",
          stream);
}

static void print_version(void) {
    printf("tensorweld %s\nkernel sets:", tw_version());
    for (int i = 0; tw_available_kernel_set(i); i++)
        printf(" %s", tw_available_kernel_set(i));
    printf("\nbuilt in:");
    for (int i = 0; tw_available_feature(i); i++)
        printf(" %s", tw_available_feature(i));
#ifdef TW_HAVE_JANSSON
    printf(" safetensors");
#endif
    puts(has_mpi() ? " mpi" : "");
}

static int print_operators(void) {
    tw_error error;
    char *names = tw_imported_operators(&error);
    if (names)
        fputs(names, stdout);
    else
        fprintf(stderr, "tensorweld: %s\n", error.message);
    free(names);
    return error.status ? EXIT_BAD_INPUT : EXIT_SUCCESS;
}

bool parse_count(const char *text, int64_t *count) {
    char *end;
    errno = 0;
    *count = strtoll(text, &end, 10);
    return end != text && !*end && errno == 0 && *count >= 0;
}

bool parse_size(const tw_option *size, int64_t *value, tw_error *error) {
    return parse_count(size->value, value) ||
           fail(error, TW_ERROR_OPTION, "the size %s is a count, not '%s'", size->key, size->value);
}

char *split_at(char *text, char separator) {
    char *found = strchr(text, separator);
    if (found) *found++ = '\0';
    return found;
}

static bool take_tokens(invocation *call, char *list, tw_error *error) {
    for (char *rest; list; list = rest) {
        rest = split_at(list, ',');
        if (call->token_count == MAX_ARGUMENTS ||
            !parse_count(list, &call->tokens[call->token_count]))
            return fail(error, TW_ERROR_OPTION, "--tokens takes counts such as 1,512, not '%s'",
                        list);
        call->token_count++;
    }
    return true;
}

static bool is_among(const char *flags, const char *flag) {
    char spaced[32];
    return flags && snprintf(spaced, sizeof spaced, " %s ", flag) < (int)sizeof spaced &&
           strstr(flags, spaced);
}

static bool take_flag(const command *chosen, invocation *call, const char *flag, char *value,
                      tw_error *error) {
    int64_t runs;
    if (is_among(chosen->own_flags, flag)) {
        call->own[call->own_count++] = (struct own_flag){flag, value};
    } else if (!is_among(chosen->flags, flag)) {
        call->options[call->option_count++] = (tw_option){flag, value};
    } else if (!strcmp(flag, "tokens")) {
        return take_tokens(call, value, error);
    } else if (!strcmp(flag, "print_after")) {
        call->print_after = value;
    } else if (!strcmp(flag, "input")) {
        call->input_paths[call->input_count++] = value;
    } else if (!strcmp(flag, "output")) {
        call->output_path = value;
    } else if (!strcmp(flag, "context")) {
        return (parse_count(value, &call->context) && call->context <= INT32_MAX) ||
               fail(error, TW_ERROR_OPTION, "--context takes a count, not '%s'", value);
    } else if (!strcmp(flag, "html")) {
        call->html = value;
    } else if (!strcmp(flag, "size")) {
        const char *count = split_at(value, '=');
        if (!count) return fail(error, TW_ERROR_OPTION, "--size takes NAME=VALUE, not '%s'", value);
        call->sizes[call->size_count++] = (tw_option){value, count};
    } else if (parse_count(value, &runs) && runs >= 1 && runs <= 1000000) {
        call->runs = (int)runs;
    } else {
        return fail(error, TW_ERROR_OPTION, "--runs takes 1 to 1000000, not '%s'", value);
    }
    return true;
}

static bool read_arguments(const command *chosen, char **words, invocation *call, tw_error *error) {
    for (; *words; words++) {
        if (strncmp(*words, "--", 2) != 0) {
            if (chosen->has_no_graph)
                return fail(error, TW_ERROR_OPTION, "%s takes only flags, not '%s'", chosen->name,
                            *words);
            if (call->graph_path)
                return fail(error, TW_ERROR_OPTION, "one graph at a time: '%s' is a second",
                            *words);
            call->graph_path = *words;
            continue;
        }
        char *flag = *words + 2, *value = split_at(flag, '=');
        for (char *dash; (dash = strchr(flag, '-'));)
            *dash = '_';
        bool *bare = !strcmp(flag, "json")      ? &call->json
                     : !strcmp(flag, "csv")     ? &call->csv
                     : !strcmp(flag, "profile") ? &call->profile
                                                : NULL;
        if (bare) {
            *bare = is_among(chosen->flags, flag) && !value;
            if (*bare) continue;
            return fail(error, TW_ERROR_OPTION, "%s does not take --%s%s", chosen->name, flag,
                        value ? " with a value" : "");
        }
        if (!value && !words[1])
            return fail(error, TW_ERROR_OPTION, "--%s is unknown, or lacks its value", flag);
        if (!take_flag(chosen, call, flag, value ? value : *++words, error)) return false;
    }
    return call->graph_path || chosen->has_no_graph ||
           fail(error, TW_ERROR_OPTION, "%s needs a graph", chosen->name);
}

static bool asks_for_help(char **words) {
    while (*words && strcmp(*words, "--help") != 0 && strcmp(*words, "-h") != 0)
        words++;
    return *words != NULL;
}

static int run_command(const command *chosen, char **words) {
    if (asks_for_help(words)) {
        printf("usage: tensorweld %s%s [flags]\n%s\n\nflags:\n%s%s", chosen->name,
               chosen->has_no_graph ? "" : " GRAPH", chosen->summary,
               chosen->has_no_graph ? "" : SHARED_HELP, chosen->help);
        return EXIT_SUCCESS;
    }
    invocation call = {.context = -1};
    tw_error error = {0};
    bool done = read_arguments(chosen, words, &call, &error) && start_ranks(&call, &error) &&
                chosen->run(&call, &error) && fflush(stdout) == 0 && !ferror(stdout);
    end_ranks(done);
    if (done) return EXIT_SUCCESS;
    fprintf(stderr, "tensorweld: %s\n", error.status ? error.message : "cannot write the output");
    return error.status == TW_ERROR_OPTION ? EXIT_BAD_USAGE : EXIT_BAD_INPUT;
}

int main(int argc, char **argv) {
    if (argc > MAX_ARGUMENTS) {
        fprintf(stderr, "tensorweld: more than %d arguments\n", MAX_ARGUMENTS);
        return EXIT_BAD_USAGE;
    }
    for (int i = 0; argc > 1 && i < COMMAND_COUNT; i++)
        if (!strcmp(argv[1], COMMANDS[i].name)) return run_command(&COMMANDS[i], argv + 2);
    if (argc == 2 && !strcmp(argv[1], "--version")) {
        print_version();
        return EXIT_SUCCESS;
    }
    if (argc == 2 && !strcmp(argv[1], "--operators")) return print_operators();
    if (argc == 2 && asks_for_help(argv + 1)) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (argc > 1 && (!strcmp(argv[1], "generate") || !strcmp(argv[1], "export")))
        fprintf(stderr, "tensorweld: %s comes with the Python package: pip install it\n\n",
                argv[1]);
    else if (argc > 1)
        fprintf(stderr, "tensorweld: unknown command '%s'\n\n", argv[1]);
    print_usage(stderr);
    return EXIT_BAD_USAGE;
}
