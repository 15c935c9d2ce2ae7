/* The command line: its commands, its help and its exit status. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

typedef struct command {
    const char *name;
    bool (*run)(invocation *call, tw_error *error);
    const char *summary, *help;
    bool has_no_graph;
    const char *operand; /* what it takes in a graph's place, or NULL */
} command;

static const command COMMANDS[] = {
    {"opt", command_opt, .summary = "print the rewritten graph",
     "  --print-after PASS  print the graph as it stands after that pass\n"
     "  --tokens N          rewrite for the range that holds N tokens\n"
     "\nexample:\n  tensorweld opt model.pt2 --print-after recognise\n"},
    {"explain", command_explain, .summary = "say what fused, what nearly did and why not",
     "  --json              print one JSON object\n"
     "  --html FILE         also write a page that shows a layer before and after each pass\n"
     "  --tokens N          rewrite for the range that holds N tokens\n"
     "\nexample:\n  tensorweld explain model.pt2 --disable muls_add\n"},
    {"run", command_run, .summary = "run the graph once, on tensors from files",
     "  --input FILE        safetensors that are named as the graph's inputs; may be repeated.\n"
     "                      An exported decoder needs only input_ids.\n"
     "  --output FILE       write the outputs, and the inputs that the graph changed, as\n"
     "                      safetensors (default: print the first values of each)\n"
     "\nexample:\n  tensorweld run model.pt2 --input in.safetensors --output out.safetensors\n"},
    {"check", command_check,
     .summary = "run both sides of each rewrite, and print a counterexample if they differ",
     "  --json              print one JSON object\n"
     "  --tolerance X       a further allowed error, relative to a result's largest value\n"
     "\nIn GRAPH's place, a rule file or the word builtin checks rules, on generated inputs:\n"
     "  --prove             also prove each rule, for all shapes and values\n"
     "  --rule NAME         only this one\n"
     "  --trials N          cases for each rule (default: 48)\n"
     "  --seed N            other cases\n"
     "\nexamples:\n  tensorweld check mine.rules\n  tensorweld check model.tw --rules "
     "mine.rules\n"},
    {"emit", command_emit, .summary = "write a Triton kernel from an operator's definition",
     "  -o, --output FILE   default: the standard output\n"
     "  --name LIB.NAME     of its torch.library operator\n"
     "  --rules FILE        where a custom operator is defined\n"
     "\nOPERATOR is a name, a call that fixes some arguments, or a rule file for the last\n"
     "operator that it defines.\n"
     "\nexamples:\n  tensorweld emit mine.rules -o mine.py\n"
     "  tensorweld emit 'add_rms_norm2(x, residual, weight, eps, cast_first=false)'\n",
     .operand = " OPERATOR"},
    {"bench", command_bench,
     .summary = "check the fused graph against the unfused one on seeded inputs, and time both",
     "  --json              print one JSON object\n"
     "  --tokens N,...      the token counts to run (default: the graph's example, and 1)\n"
     "  --runs N            timed runs of each, taken in turns (default: about 2 s of them)\n"
     "  --context N         tokens in a decoder's cache (default: 0 in prefill, 128 in decode)\n"
     "  --profile           add the time by operator, and its share of this machine's limit\n"
     "\nexamples:\n  tensorweld bench model.pt2 --quantize w8a8 --profile\n"
     "  tensorweld bench model.tw --tokens 1,512 --size capacity=1024\n"},
    {"estimate", command_estimate,
     .summary = "estimate a step's time and memory on a device, or rank a sweep of cases",
     "  --device NAME       such as a100-80gb or atlas-a2-376t, or a file (default: host)\n"
     "  --batch N           sequences (default: the graph's example)\n"
     "  --tokens N          new tokens of each sequence (default: the graph's example)\n"
     "  --context N         tokens of each that are already cached (default: 0)\n"
     "  --host-ms X         the serving software's time to issue a step (default: 0)\n"
     "  --ranks-per-host N  default: as many as a host has devices\n"
     "  --trace FILE        also write the step's timeline, which Perfetto opens\n"
     "  --json, --csv       print one JSON object, or a row for each case\n"
     "\nLists in --device, --tp, --quantize, --batch, --tokens and --context sweep.\n"
     "\nany of these estimates a deployment, which serves a load or takes one step:\n"
     "  --engine NAME       vllm, sglang, trtllm, vllm-ascend, tensorweld, or a file\n"
     "  --prompt-tokens N, --output-tokens N\n"
     "  --concurrency N     clients that each keep a request going; or else\n"
     "  --rate X            requests a second\n"
     "  --dp N, --ep N, --pp N   replicas of attention, groups of experts, and stages\n"
     "  --prefill-tp N      read prompts on that many further devices\n"
     "  --kv-cache DTYPE    auto, bf16, fp8 or int8\n"
     "  --draft-tokens N, --acceptance X   speculation\n"
     "\nexamples:\n"
     "  tensorweld estimate model.pt2 --device h100-80gb --tp 2 --tokens 1 --context 4096\n"
     "  tensorweld estimate model.pt2 --device a100-80gb --tp 1,2,4 --quantize none,w8a8\n"},
    {"plan", command_plan,
     .summary = "find the split, scheme and concurrency that serve the most within limits",
     "  --device A,B        the kinds to choose from\n"
     "  --devices N         how many there are\n"
     "  --ttft-ms X         the limit on the mean time to the first token\n"
     "  --tpot-ms X         the limit on the mean time per further token\n"
     "  --prompt-tokens N, --output-tokens N   default: 1024 of each\n"
     "  --engine NAME       as for estimate, like --kv-cache, --draft-tokens and --acceptance\n"
     "  --html FILE         also draw throughput against latency\n"
     "  --json              print one JSON object\n"
     "\nexample:\n  tensorweld plan model.pt2 --device h200,b200 --devices 8 --tpot-ms 30\n"},
    {"suggest", command_suggest,
     .summary = "find what is left to fuse, and rank it by the time that it would save",
     "  --device NAME       as for estimate, and so are --batch, --tokens and --context\n"
     "  --json              print one JSON object\n"
     "  -o, --output FOLDER write each as a definition with its rule, a kernel and a test\n"
     "\nexample:\n  tensorweld suggest model.pt2 --device h100-80gb --tokens 2048 -o fusions\n"},
    {"calibrate", command_calibrate,
     .summary = "measure this machine, as the device 'host' of estimate",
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
    "  --quantize SCHEME   int8, int4, w8a16, w8a8, w8a8_static, fp8, w4a16, w4a8, mxfp4\n"
    "                      or mxfp4a16\n"
    "  --rules FILE        add the rules of a file\n"
    "  --disable NAME,...  switch off passes or rules\n"
    "  --OPTION VALUE      any other of the compiler's options, such as --fuse false\n";

static void print_usage(FILE *stream) {
    fputs("usage: tensorweld COMMAND GRAPH [flags]\n"
          "       tensorweld generate MODEL PROMPT [flags]\n"
          "       tensorweld chat MODEL [flags]\n"
          "       tensorweld serve MODEL [flags]\n"
          "       tensorweld export MODEL -o FILE.pt2 [flags]\n"
          "       tensorweld compare MODEL --quantize A,B,... [flags]\n"
          "       tensorweld emit OPERATOR [flags]\n"
          "       tensorweld calibrate [flags]\n\ncommands:\n"
          "  generate  stream a model's answer (needs the Python package)\n"
          "  chat      talk with a model (needs the Python package)\n"
          "  serve     serve a model through OpenAI's API (needs the Python package)\n"
          "  export    write a model as a .pt2 file (needs the Python package)\n"
          "  compare   measure quantisation schemes on a model (needs the Python package)\n",
          stream);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(stream, "  %-9s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nGRAPH is a .pt2 file, a file of IR text or, with the Python package, a MODEL: a\n"
          "hub name or a folder. See also 'tensorweld COMMAND --help',\n"
          "'tensorweld --operators' and 'tensorweld --version'.\n",
          stream);
}

static bool needs_python(const char *name) {
    static const char *const NAMES[] = {"generate", "chat", "serve", "export", "compare"};
    for (size_t i = 0; i < sizeof NAMES / sizeof *NAMES; i++)
        if (!strcmp(name, NAMES[i])) return true;
    return false;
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
#ifdef TW_HAVE_MPI
    printf(" mpi");
#endif
    putchar('\n');
}

static int print_operators(void) {
    tw_error error;
    if (print_and_free(tw_imported_operators(&error), false)) return EXIT_SUCCESS;
    fprintf(stderr, "tensorweld: %s\n", error.message);
    return EXIT_BAD_INPUT;
}

static bool asks_for_help(char **words) {
    while (*words && strcmp(*words, "--help") != 0 && strcmp(*words, "-h") != 0)
        words++;
    return *words != NULL;
}

static int run_command(const command *chosen, int count, char **words) {
    if (asks_for_help(words)) {
        printf("usage: tensorweld %s%s [flags]\n%s\n\nflags:\n%s%s", chosen->name,
               chosen->has_no_graph ? ""
               : chosen->operand    ? chosen->operand
                                    : " GRAPH",
               chosen->summary, chosen->has_no_graph || chosen->operand ? "" : SHARED_HELP,
               chosen->help);
        return EXIT_SUCCESS;
    }
    invocation call;
    tw_error error = {0};
    bool done = read_flags(count, words, !chosen->has_no_graph, &call, &error) &&
                start_ranks(&call, &error) && chosen->run(&call, &error) && fflush(stdout) == 0 &&
                !ferror(stdout);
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
        if (!strcmp(argv[1], COMMANDS[i].name))
            return run_command(&COMMANDS[i], argc - 1, argv + 1);
    if (argc == 2 && !strcmp(argv[1], "--version")) {
        print_version();
        return EXIT_SUCCESS;
    }
    if (argc == 2 && !strcmp(argv[1], "--operators")) return print_operators();
    if (argc == 2 && asks_for_help(argv + 1)) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (argc > 1 && needs_python(argv[1]))
        fprintf(stderr, "tensorweld: %s comes with the Python package: pip install it\n\n",
                argv[1]);
    else if (argc > 1)
        fprintf(stderr, "tensorweld: unknown command '%s'\n\n", argv[1]);
    print_usage(stderr);
    return EXIT_BAD_USAGE;
}
