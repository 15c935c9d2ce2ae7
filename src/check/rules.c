/* Checking rules. Each case is run on every kind of values. After a failure, a few more tiny cases
 * are tried, for a counterexample that is small enough to read. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "check/checker.h"
#include "symbolic/prove.h"

enum {
    DEFAULT_TRIALS = 48,
    TRIES_PER_TRIAL = 60,
    EFFORT_PER_TRIAL = 60,
    MOST_RANKS = 3,
    SMALL = 12,
    NUDGES = 4,
    WIDE_TRIALS = 3,
    MOST_WIDE_ELEMENTS = 1 << 17,
    MOST_PLANTED = 64,
    SWEPT_WIDTH = 128, /* one power of two in bf16, so that no value hides among far larger ones */
};

typedef struct rule_check {
    tw_checker *checker;
    const tw_rule *rule;
    uint64_t seed;
    int passed, tries, effort;
    bool lacks_kernel, lacks_proof;
    double planted[MOST_PLANTED]; /* the numbers that it names */
    int planted_count, first_bits;
    int64_t smallest; /* the elements of the counterexample's inputs; -1 without one */
    tw_text counterexample;
    tw_error obstacle; /* the latest reason for which a case came to nothing */
} rule_check;

static int64_t count_elements(const tw_tensors *inputs, int ranks) {
    int64_t elements = 0;
    for (int rank = 0; rank < ranks; rank++)
        for (int i = 0; i < inputs[rank].count; i++)
            elements += tw_tensor_elements(&inputs[rank].items[i]);
    return elements;
}

/* `failure` is the replacement's, if it could not run. */
static void keep_counterexample(rule_check *t, const tw_case *c, const tw_tensors *inputs,
                                tw_difference difference, const tw_error *failure) {
    const int64_t elements = count_elements(inputs, c->before.ranks);
    if (t->smallest >= 0 && elements >= t->smallest) return;
    t->smallest = elements;
    tw_text *text = &t->counterexample;
    text->length = 0;
    if (failure)
        tw_text_printf(text, "the pattern runs, but %s", failure->message);
    else
        tw_describe_difference(text, &c->before, &c->after, difference);
    tw_describe_inputs(text, &c->before, inputs);
    tw_describe_statements(text, "before", &c->before);
    tw_describe_statements(text, "after", &c->after);
}

static void note_obstacle(rule_check *t, const tw_error *cause) {
    if (cause->status == TW_ERROR_MEMORY) (void)tw_fail_memory(t->checker->error);
    if (tw_failed(cause)) t->obstacle = *cause;
}

typedef enum result { NOT_RUN, SAME, DIFFERENT } result;

static bool run_pattern(rule_check *t, tw_rank_graphs *graphs, tw_input_recipe recipe,
                        tw_tensors *inputs, tw_error *cause) {
    for (int rank = 0; rank < graphs->ranks; rank++)
        if (!tw_make_inputs(graphs->texts[rank], rank, recipe, &inputs[rank], cause)) return false;
    return tw_rank_graphs_run(t->checker, graphs, inputs, cause);
}

/* A softmax of large scores magnifies their roundings, a weighted sum may cancel, and scores in f16
 * may overflow. Such inputs say nothing of a rule. They show in that the pattern's own results move
 * about as far when its inputs move by a step. */
static bool is_ill_conditioned(rule_check *t, const tw_case *c, tw_input_recipe recipe,
                               tw_difference found) {
    const tw_tensor *worst = &c->before.results[found.rank].items[found.result];
    if (worst->dtype == TW_F16 && isnan(tw_element(worst, found.position))) return true;
    tw_tensors inputs[MOST_RANKS] = {{0}};
    tw_rank_graphs again = {.ranks = c->before.ranks};
    memcpy((void *)again.texts, (const void *)c->before.texts, sizeof again.texts);
    tw_error cause = {0};
    recipe.nudged = true;
    const bool is_ill = run_pattern(t, &again, recipe, inputs, &cause) &&
                        found.error < NUDGES * tw_compare_results(&c->before, &again, 0).error;
    note_obstacle(t, &cause);
    for (int rank = 0; rank < again.ranks; rank++) {
        tw_tensors_free(&inputs[rank]);
        tw_tensors_free(&again.results[rank]);
    }
    return is_ill;
}

static result run_inputs(rule_check *t, tw_case *c, tw_values values, tw_input_layout layout,
                         tw_tensors *inputs) {
    const tw_input_recipe recipe = {values,
                                    layout,
                                    .seed = tw_hash_mix(c->seed + values, layout),
                                    c->scale,
                                    c->width ? MOST_WIDE_ELEMENTS : INT64_MAX,
                                    t->planted,
                                    t->planted_count,
                                    t->first_bits};
    tw_error cause = {0};
    const bool ran = run_pattern(t, &c->before, recipe, inputs, &cause);
    if (ran && layout > TW_LAYOUT_ALIASED && !tw_case_accepts(t->checker, t->rule, c, inputs))
        return NOT_RUN;
    const bool both_ran = ran && tw_rank_graphs_run(t->checker, &c->after, inputs, &cause);
    t->lacks_kernel |= c->before.lacks_kernel || c->after.lacks_kernel;
    if (!ran || t->lacks_kernel) {
        note_obstacle(t, &cause);
        return NOT_RUN;
    }
    if (!both_ran) {
        if (tw_failed(&cause)) keep_counterexample(t, c, inputs, (tw_difference){0}, &cause);
        return DIFFERENT;
    }
    tw_difference found =
        tw_compare_results(&c->before, &c->after, t->checker->settings->tolerance);
    /* Once a rule is known to be wrong, a single flip shows it. */
    tw_disparity least = c->attends ? TW_WRONG : t->smallest >= 0 ? TW_FLIPS : TW_ROUNDED;
    if (found.disparity < least) return SAME;
    if (c->attends && found.position >= 0 && is_ill_conditioned(t, c, recipe, found))
        return NOT_RUN;
    keep_counterexample(t, c, inputs, found, NULL);
    return DIFFERENT;
}

/* Wide rows are slow to fill, and are there for what only their length shows. */
static bool is_worth_running(const tw_case *c, tw_values values) {
    if ((c->attends || c->routes) && values >= TW_VALUES_HUGE) return false;
    return !c->width || values == TW_VALUES_MIXED;
}

static bool calls_host(const tw_rule *rule) {
    for (int i = 0; i < tw_rule_statements(rule); i++)
        if (tw_rule_statement(rule, i)->foreign) return true;
    return rule->traced != NULL;
}

/* Our own kernels are tested on strides, so a rule with no others gets one layout for each case. */
static bool is_worth_laying_out(const rule_check *t, const tw_case *c, tw_input_layout layout) {
    if (calls_host(t->rule) && !t->rule->takes_strides) return layout == TW_LAYOUT_ALIASED;
    if (calls_host(t->rule)) return !c->width || layout == TW_LAYOUT_SLICED;
    return !c->width && (int)layout == 1 + t->passed % (TW_LAYOUT_COUNT - 1);
}

static bool passes(rule_check *t, tw_case *c, tw_tensors *inputs) {
    if (run_inputs(t, c, TW_VALUES_ORDINARY, TW_LAYOUT_CONTIGUOUS, inputs) != SAME) return false;
    for (tw_values values = TW_VALUES_ORDINARY + 1; values < TW_VALUES_COUNT; values++)
        if (is_worth_running(c, values) &&
            run_inputs(t, c, values, TW_LAYOUT_CONTIGUOUS, inputs) == DIFFERENT)
            return false;
    for (tw_input_layout layout = TW_LAYOUT_CONTIGUOUS + 1; layout < TW_LAYOUT_COUNT; layout++)
        if (is_worth_laying_out(t, c, layout) &&
            run_inputs(t, c, TW_VALUES_ORDINARY, layout, inputs) == DIFFERENT)
            return false;
    if (!t->lacks_proof || c->attends || c->routes) return true;
    if (run_inputs(t, c, TW_VALUES_PLANTED, TW_LAYOUT_CONTIGUOUS, inputs) == DIFFERENT)
        return false;
    for (t->first_bits = 0; c->width == SWEPT_WIDTH && t->first_bits <= UINT16_MAX;
         t->first_bits += SWEPT_WIDTH)
        if (run_inputs(t, c, TW_VALUES_SWEPT, TW_LAYOUT_CONTIGUOUS, inputs) == DIFFERENT)
            return false;
    return true;
}

static void run_case(rule_check *t, tw_case *c) {
    tw_tensors inputs[MOST_RANKS] = {{0}};
    t->passed += passes(t, c, inputs);
    for (int rank = 0; rank < MOST_RANKS; rank++)
        tw_tensors_free(&inputs[rank]);
}

static bool communicates(const tw_rule *rule) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_op *op = tw_rule_statement(rule, i)->op;
        if (op && (op->traits & TW_TRAIT_COLLECTIVE)) return true;
    }
    for (int i = 0; i < rule->examples.count; i++)
        if (tw_example_has_rank(rule->examples.items[i])) return true;
    return false;
}

/* Most guesses for a rule with examples come to nothing, so they get most of the tries. */
static void try_case(rule_check *t, int scale, int64_t width, int ranks) {
    static const tw_dtype DTYPES[] = {TW_BF16, TW_F32, TW_F16};
    const tw_rule *rule = t->rule;
    tw_case c = {.seed = tw_random(&t->seed),
                 .scale = scale,
                 .width = width,
                 .dtype = TW_PICK(&t->seed, DTYPES),
                 .ranks = communicates(rule) ? ranks : 1};
    const int example = t->tries++ % 8 == 0 && rule->examples.count > 0 && !width
                            ? tw_random_below(&t->seed, rule->examples.count)
                            : -1;
    bool made = rule->traced ? tw_traced_case(t->checker, rule, &c)
                : example >= 0
                    ? tw_example_case(t->checker, rule, rule->examples.items[example], &c)
                    : tw_guess_case(t->checker, rule, &c);
    t->effort += c.effort * (rule->traced ? EFFORT_PER_TRIAL * 2 / 3 : 1);
    if (made)
        run_case(t, &c);
    else if (!width && (example >= 0 || rule->examples.count == 0))
        note_obstacle(t, &c.refusal);
    tw_rank_graphs_free(&c.before);
    tw_rank_graphs_free(&c.after);
    free(c.arguments);
}

static const char *find_unrunnable(const tw_checker *checker, const tw_rule *rule) {
    const tw_check_host *host = checker->settings->host;
    for (int i = 0; i < tw_rule_statements(rule) && !rule->traced; i++) {
        const tw_foreign *call = tw_rule_statement(rule, i)->foreign;
        if (call && !(host && host->signature(host->context, call->name))) return call->name;
    }
    return NULL;
}

static bool may_go_on(const rule_check *t, int trials) {
    return !tw_failed(t->checker->error) && !t->lacks_kernel &&
           t->tries / TRIES_PER_TRIAL < trials && t->effort / EFFORT_PER_TRIAL < trials;
}

static void try_small_cases(rule_check *t, int wanted, int trials) {
    while (t->smallest < 0 && t->passed < wanted && may_go_on(t, trials))
        try_case(t, t->passed ? t->passed % 3 : t->tries % 3, 0,
                 2 * t->passed < trials ? 2 : MOST_RANKS);
}

/* Widths of real models' rows: beyond a kernel's usual blocks, and no multiple of them. The later
 * ones are for rules whose guards or costs rule the earlier out. */
static void try_wide_cases(rule_check *t, int wanted) {
    static const int64_t WIDTHS[] = {14336, 5120, 2880, 896, 256, 128, 64};
    const int tries = t->tries, effort = t->effort;
    for (int i = 0; i < TW_COUNT_OF(WIDTHS) && t->smallest < 0 && t->passed < wanted; i++) {
        const int passed = t->passed;
        for (t->tries = t->effort = 0; t->smallest < 0 && t->passed == passed && may_go_on(t, 2);)
            try_case(t, 0, WIDTHS[i], 2);
    }
    t->tries = tries;
    t->effort = effort;
}

static void shrink_counterexample(rule_check *t, int trials) {
    const int passed = t->passed;
    for (t->tries = t->effort = 0;
         t->smallest > SMALL && t->passed - passed < 4 * trials && may_go_on(t, 1 + trials / 6);)
        try_case(t, 0, 0, 2);
    t->passed = passed;
}

static void plant_numbers(rule_check *t, const tw_expr *exprs, int count) {
    for (int i = 0; i < count; i++) {
        double number;
        plant_numbers(t, exprs[i].items, exprs[i].count);
        if (t->planted_count + 2 > MOST_PLANTED || !tw_arg_number(exprs[i].literal, &number))
            continue;
        t->planted[t->planted_count++] = number;
        t->planted[t->planted_count++] = -number;
    }
}

static void try_every_value(rule_check *t) {
    const int passed = t->passed;
    for (t->tries = t->effort = 0;
         t->smallest < 0 && t->passed < passed + WIDE_TRIALS && may_go_on(t, 2);)
        try_case(t, 0, SWEPT_WIDTH, 2);
}

static void try_cases(rule_check *t, int trials) {
    const int wide = (int)tw_min(WIDE_TRIALS, trials / 2);
    try_small_cases(t, trials - wide, trials);
    if (t->smallest >= 0) shrink_counterexample(t, trials);
    try_wide_cases(t, t->passed + wide);
    try_small_cases(t, trials, trials);
    if (t->lacks_proof && !calls_host(t->rule)) try_every_value(t);
}

static void explain_unchecked(const rule_check *t, const char *unrunnable, tw_text *detail) {
    if (unrunnable)
        tw_text_printf(detail, "it calls %s, which %s", unrunnable,
                       t->checker->settings->host
                           ? "is no operator that the host has a kernel or a reference for"
                           : "only a host can run: use tensorweld.check in Python");
    else if (tw_failed(&t->obstacle))
        tw_text_printf(detail, "no case was found in which it applies and runs; in the last, %s",
                       t->obstacle.message);
    else
        tw_text_add(detail,
                    "no types were found that fit its pattern and guards; give it an example");
}

/* A proof is of the definitions, so the kernels are tested all the same. */
static void check_rule(tw_checker *checker, const tw_rule *rule) {
    const tw_check_settings *settings = checker->settings;
    const int trials =
        settings->trials ? settings->trials : DEFAULT_TRIALS / (communicates(rule) ? 3 : 1);
    rule_check t = {checker, rule, settings->seed, .smallest = -1};
    char remarks[2 * sizeof t.obstacle.message];
    tw_text proof = tw_text_over(remarks, sizeof remarks);
    const bool is_proved = checker->builtin && tw_prove_rule(checker->builtin, checker->own, rule,
                                                             &proof, checker->error);
    t.lacks_proof = checker->builtin && !is_proved;
    for (int i = 0; t.lacks_proof && i < tw_rule_statements(rule); i++)
        plant_numbers(&t, tw_rule_statement(rule, i)->args, tw_rule_statement(rule, i)->arg_count);

    const char *unrunnable = find_unrunnable(checker, rule);
    checker->lends_strides = rule->takes_strides;
    if (!unrunnable) try_cases(&t, trials);
    const int passed = t.lacks_kernel ? 0 : t.passed;
    const tw_verdict verdict = t.smallest >= 0 ? TW_REFUTED
                               : is_proved     ? TW_PROVED
                               : passed        ? TW_PASSED
                                               : TW_UNCHECKED;

    tw_text *detail = &t.counterexample;
    if (verdict == TW_UNCHECKED) explain_unchecked(&t, unrunnable, detail);
    if (t.lacks_proof) tw_text_add(detail, detail->length ? "\n  no proof: " : "no proof: ");
    if (verdict == TW_REFUTED && is_proved)
        tw_text_add(detail,
                    "\n  its definitions are proved equal, so a kernel departs from its own");
    else
        tw_text_add(detail, remarks);
    tw_checker_find(checker, rule->name, verdict, passed + (t.smallest >= 0), detail);
}

static bool is_chosen(const tw_check_settings *settings, const tw_pipeline *pipeline, int index) {
    const tw_rule *rules = pipeline->rules.rules.items, *rule = &rules[index];
    for (int i = 0; i < index && rule->traced; i++)
        if (!strcmp(rules[i].name, rule->name)) return false; /* another outline of it */
    if (!settings->rule) return rule->is_builtin == settings->builtin;
    return tw_name_covers(settings->rule, rule->name) ||
           (rule->in_dialect && !strcmp(settings->rule, pipeline->dialect));
}

/* Without `builtin`, nothing is proved. */
static tw_check *check_rules(tw_engine *engine, const tw_check_settings *settings,
                             const tw_rule_set *builtin, tw_error *error) {
    tw_checker checker;
    const tw_rule_set *set = &engine->pipeline.rules;
    if (!tw_checker_open(&checker, settings, error)) return NULL;
    checker.builtin = builtin;
    checker.own = set;
    for (int i = 0; i < set->rules.count && !tw_failed(error); i++)
        if (is_chosen(checker.settings, &engine->pipeline, i))
            check_rule(&checker, &set->rules.items[i]);
    if (checker.settings->rule && !tw_check_finding(checker.check, 0))
        tw_error_set(error, TW_ERROR_OPTION, "there is no rule '%s' to check",
                     checker.settings->rule);
    return tw_checker_close(&checker);
}

tw_check *tw_check_rules(tw_engine *engine, const tw_check_settings *settings, tw_error *error) {
    return check_rules(engine, settings, NULL, error);
}

tw_check *tw_prove_rules(tw_engine *engine, const tw_check_settings *settings, tw_error *error) {
    tw_rule_set builtin = {0};
    tw_error_clear(error);
    tw_check *check = tw_load_definitions(&builtin, error)
                          ? check_rules(engine, settings, &builtin, error)
                          : NULL;
    tw_arena_free(&builtin.arena);
    return check;
}
