/* Seeded mutations of the graphs in tests/ir and of the built-in rules. Each is either refused with
 * its place, or goes all the way; and a graph then computes the same with and without the passes.
 * TENSORWELD_MUTATION_ROUNDS asks for a longer search. */
#include "helpers.h"

#include <ctype.h>
#include <glob.h>
#include <math.h>

#include "base/file.h"
#include "passes/pipeline.h"

enum { LONGEST_TEXT = 65536, MOST_CASES = 256 };

#define WRITTEN_OUT "attention.written_out attention.biased_products"

static const char ALL_BUT_IMPORT[] =
    "canonicalise recognise merge_projections add_norm qkv_rmsnorm_rope muls_add elementwise";
/* These change the order of a sum or a last bit, which a mutated graph can magnify without end. */
static const char INEXACT_RULES[] =
    "power linear attention.spelled_out attention.casts rms_norm.by_quotient swiglu.sigmoid "
    "swiglu.widened_sigmoid layer_norm.by_quotient gelu.erf gelu.tanh " WRITTEN_OUT;

typedef struct corpus {
    int count;
    char texts[MOST_CASES][LONGEST_TEXT];
} corpus;

static void copy_without_comments(char *to, const char *from, size_t length) {
    REQUIRE(length < LONGEST_TEXT / 2);
    bool comment = false;
    for (size_t i = 0; i < length; i++) {
        if (!comment && from[i] != '#') *to++ = from[i];
        comment = from[i] == '#' || (comment && from[i] != '\n');
    }
    *to = '\0';
}

/* The cases that parse. */
static const corpus *ir_cases(void) {
    static corpus cases;
    if (cases.count) return &cases;
    glob_t files;
    REQUIRE(glob(SOURCE_FOLDER "/tests/ir/*/*.tw", 0, NULL, &files) == 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        size_t length;
        tw_error error = {0};
        char *file = tw_read_file(files.gl_pathv[i], &length, &error);
        REQUIRE(file);
        for (const char *start = file, *end; start < file + length; start = end + 1) {
            end = memmem(start, length - (size_t)(start - file), "\n# ----", 7);
            if (!end) end = file + length;
            REQUIRE(cases.count < MOST_CASES);
            char *text = cases.texts[cases.count];
            copy_without_comments(text, start, (size_t)(end - start));
            tw_graph *graph = tw_graph_parse(text, strlen(text), "test", &error);
            cases.count += graph != NULL;
            tw_graph_free(graph);
        }
        free(file);
    }
    globfree(&files);
    return &cases;
}

static int rounds(int usual) {
    const char *asked = getenv("TENSORWELD_MUTATION_ROUNDS");
    return asked ? (int)strtol(asked, NULL, 10) : usual;
}

/* Mutating */

typedef struct span {
    int start, length;
} span;

static bool is_in_word(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '.';
}

static span random_word(const char *text, uint64_t *seed) {
    for (const int length = (int)strlen(text);;) {
        int start = random_below(seed, length), end = start;
        if (!is_in_word(text[start]) || (start > 0 && is_in_word(text[start - 1]))) continue;
        while (is_in_word(text[end]))
            end++;
        return (span){start, end - start};
    }
}

static void splice(char *text, span old, const char *fresh, int length) {
    char result[LONGEST_TEXT] = {0};
    snprintf(result, sizeof result, "%.*s%.*s%s", old.start, text, length, fresh,
             text + old.start + old.length);
    memcpy(text, result, strlen(result) + 1);
}

static void replace_everywhere(char *text, span word, const char *fresh) {
    char old[LONGEST_TEXT];
    snprintf(old, sizeof old, "%.*s", word.length, text + word.start);
    for (char *at = text; (at = strstr(at, old)); at++)
        if (at > text && !is_in_word(at[-1]) && !is_in_word(at[word.length]))
            splice(text, (span){(int)(at - text), word.length}, fresh, (int)strlen(fresh));
}

/* Mostly one word for another of its kind, since that often still parses. */
static void mutate(char *text, uint64_t *seed) {
    static const char *const NUMBERS[] = {"0", "1",  "2",   "3",
                                          "t", "-1", "0.5", "9223372036854775807"};
    static const char *const SCRAPS[] = {"",  "(",  ")",  "[",  "]",    "{",  "}", ",",    "=",
                                         "?", "\"", "\\", "\r", "\xff", "**", "-", "none", "_"};
    span word = random_word(text, seed), other = random_word(text, seed);
    int kind = random_below(seed, 8);
    if (kind == 0) {
        const char *scrap = SCRAPS[random_below(seed, TW_COUNT_OF(SCRAPS))];
        splice(text, (span){random_below(seed, (int)strlen(text)), 1}, scrap, (int)strlen(scrap));
    } else if (!isdigit((unsigned char)text[word.start])) {
        splice(text, word, text + other.start, other.length);
    } else if (kind < 5) {
        replace_everywhere(text, word, NUMBERS[random_below(seed, 5)]);
    } else {
        const char *number = NUMBERS[random_below(seed, TW_COUNT_OF(NUMBERS))];
        splice(text, word, number, (int)strlen(number));
    }
}

/* Checking */

static void assert_close(const call *a, const call *b, double tolerance, const char *text) {
    for (int t = 0; t < a->input_count + a->output_count; t++) {
        for (int64_t i = 0; i < tw_tensor_elements(&a->tensors[t]); i++) {
            double x = tw_tensor_get(&a->tensors[t], i), y = tw_tensor_get(&b->tensors[t], i);
            if (x != y && !(isnan(x) && isnan(y)) && !(fabs(x - y) <= tolerance * fmax(1, fabs(y))))
                STOP("tensor %d has %.9g for %.9g in\n%s", t, x, y, text);
        }
    }
}

/* Returns whether the graph ran. */
static bool check_graph(const char *text, tw_engine *rewriting, tw_engine *plain,
                        double tolerance) {
    tw_error error;
    tw_graph *graph = tw_graph_parse(text, strlen(text), "test", &error);
    if (!graph) {
        assert_error(&error, TW_ERROR_INPUT, "test:");
        return false;
    }
    tw_program *programs[] = {program_of(rewriting, text), program_of(plain, text)};
    char *rewritten = tw_program_print(programs[0], 1, NULL, &error);
    if (!rewritten) STOP("%s in\n%s", error.message, text);
    tw_graph_free(graph_of(rewritten));
    free(rewritten);
    int64_t symbols[16];
    for (int i = 0; i < TW_COUNT_OF(symbols); i++)
        symbols[i] = 4;
    call calls[2];
    bool ran = tw_graph_symbol_count(graph) <= TW_COUNT_OF(symbols) &&
               call_prepare(&calls[0], graph, programs[0], symbols);
    if (ran) {
        REQUIRE(call_prepare(&calls[1], graph, programs[1], symbols));
        ran = call_run(&calls[1], programs[1], NULL, &error);
        if (!call_run(&calls[0], programs[0], NULL, &error) && ran)
            STOP("%s in\n%s", error.message, text);
        if (ran) assert_close(&calls[0], &calls[1], tolerance, text);
        call_free(&calls[0]);
        call_free(&calls[1]);
    }
    tw_program_free(programs[0]);
    tw_program_free(programs[1]);
    tw_graph_free(graph);
    return ran;
}

/* `tensorweld bench` leaves canonicalisation and some recognisers on for both of its sides. */
static void all_passes_together_keep_the_meaning(void **state) {
    (void)state;
    const corpus *cases = ir_cases();
    tw_engine *rewriting = ENGINE({"threads", "1"}),
              *plain = ENGINE({"threads", "1"}, {"disable", ALL_BUT_IMPORT});
    /* Attention does not round its scores to bf16. `tensorweld check` holds those rules to that. */
    tw_engine *narrow = ENGINE({"threads", "1"}, {"disable", WRITTEN_OUT});
    int ran = 0;
    for (int i = 0; i < cases->count; i++) {
        const char *text = cases->texts[i];
        ran += check_graph(text, strstr(text, "bf16") ? narrow : rewriting, plain, 0x1p-20);
    }
    tw_engine_free(narrow);
    assert_true(ran > cases->count * 3 / 4);
    tw_engine_free(rewriting);
    tw_engine_free(plain);
}

static void mutated_graphs_are_refused_or_keep_their_meaning(void **state) {
    (void)state;
    const corpus *cases = ir_cases();
    tw_engine *rewriting = ENGINE({"threads", "1"}, {"disable", INEXACT_RULES}),
              *plain = ENGINE({"threads", "1"}, {"disable", ALL_BUT_IMPORT});
    uint64_t seed = 1;
    int ran = 0, count = rounds(4000);
    for (int round = 0; round < count; round++) {
        char text[LONGEST_TEXT] = {0};
        memcpy(text, cases->texts[round % cases->count], sizeof text);
        for (int changes = 1 + random_below(&seed, 2); changes > 0; changes--)
            mutate(text, &seed);
        ran += check_graph(text, rewriting, plain, 0);
    }
    assert_true(ran > count / 20);
    tw_engine_free(rewriting);
    tw_engine_free(plain);
}

typedef struct rewriting {
    const tw_pipeline *pipeline;
    tw_rewriter rewriter;
} rewriting;

static bool rewrite(void *context) {
    rewriting *job = context;
    return tw_pipeline_run(
        &(tw_pipeline_job){.pipeline = job->pipeline, .rewriter = &job->rewriter, .shard = -1});
}

/* A mutated rule may be wrong, or endless, but the graph that it leaves must verify. */
static void apply_to_every_case(const tw_pipeline *pipeline, const char *rules) {
    const corpus *cases = ir_cases();
    for (int i = 0; i < cases->count; i++) {
        tw_error error = {0};
        rewriting job = {pipeline,
                         {.graph = graph_of(cases->texts[i]), .tokens = 1, .error = &error}};
        if (!tw_arena_try(&job.rewriter.graph->arena, rewrite, &job, &error) &&
            !strstr(error.message, "does not end"))
            STOP("%s with\n%s\n%s", error.message, rules, cases->texts[i]);
        tw_graph_free(job.rewriter.graph);
    }
}

static void mutated_rules_are_refused_or_leave_sound_graphs(void **state) {
    (void)state;
    int files = 0, accepted = 0, count = rounds(4000) / 8;
    while (TW_BUILTIN_RULES[files].name)
        files++;
    REQUIRE(files > 0);
    uint64_t seed = 1;
    for (int round = 0; round < count; round++) {
        const tw_embedded_file *file = &TW_BUILTIN_RULES[round % files];
        char text[LONGEST_TEXT] = {0};
        copy_without_comments(text, (const char *)file->text, file->length);
        mutate(text, &seed);
        tw_pipeline pipeline = {0};
        tw_error error = {0};
        if (tw_pipeline_add_rules(&pipeline, text, strlen(text), "test", &error)) {
            apply_to_every_case(&pipeline, text);
            accepted++;
        } else {
            assert_error(&error, TW_ERROR_INPUT, "test:");
        }
        tw_pipeline_free(&pipeline);
    }
    assert_true(accepted > count / 20);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_passes_together_keep_the_meaning),
        cmocka_unit_test(mutated_graphs_are_refused_or_keep_their_meaning),
        cmocka_unit_test(mutated_rules_are_refused_or_leave_sound_graphs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
