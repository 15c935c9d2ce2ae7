/* Checking rules. Each case is run on every kind of values. After a failure, a few more tiny cases
 * are tried, for a counterexample that is small enough to read. */
#include <stdlib.h>

#include "api/check_cases.h"
#include "base/random.h"

enum {
    DEFAULT_TRIALS = 48,
    TRIES_PER_TRIAL = 60,
    EFFORT_PER_TRIAL = 60,
    MOST_RANKS = 3,
    SMALL = 12
};

typedef struct trying {
    tw_checker *checker;
    const tw_rule *rule;
    uint64_t seed;
    int passed, tries, effort;
    int64_t smallest; /* the elements of the counterexample's inputs; -1 without one */
    tw_text counterexample;
    tw_error obstacle; /* the latest reason for which a case came to nothing */
} trying;

static int64_t count_elements(const tw_tensors *inputs, int ranks) {
    int64_t elements = 0;
    for (int rank = 0; rank < ranks; rank++)
        for (int i = 0; i < inputs[rank].count; i++)
            elements += tw_tensor_elements(&inputs[rank].items[i]);
    return elements;
}

/* `failure` is the replacement's, if it could not run. */
static void keep_counterexample(trying *t, const tw_case *c, const tw_tensors *inputs,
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
    tw_describe_side(text, "before", &c->before);
    tw_describe_side(text, "after", &c->after);
}

static void note_obstacle(trying *t, const tw_error *cause) {
    if (cause->status == TW_ERROR_MEMORY) (void)tw_fail_memory(t->checker->error);
    if (tw_failed(cause)) t->obstacle = *cause;
}

typedef enum result { NOT_RUN, SAME, DIFFERENT } result;

static result run_values(trying *t, tw_case *c, tw_values values, tw_tensors *inputs) {
    tw_error cause = {0};
    bool ran = true;
    for (int rank = 0; ran && rank < c->before.ranks; rank++)
        ran = tw_make_inputs(c->before.texts[rank], rank, values, c->seed + values, c->scale,
                             &inputs[rank], &cause);
    if (!ran || !tw_side_run(t->checker, &c->before, inputs, &cause)) {
        note_obstacle(t, &cause);
        return NOT_RUN;
    }
    if (!tw_side_run(t->checker, &c->after, inputs, &cause)) {
        if (tw_failed(&cause)) keep_counterexample(t, c, inputs, (tw_difference){0}, &cause);
        return DIFFERENT;
    }
    tw_difference found = tw_compare_sides(&c->before, &c->after, t->checker->settings->tolerance);
    /* Once a rule is known to be wrong, a single flip shows it. */
    tw_disparity least = tw_side_attends(&c->after) ? TW_WRONG
                         : t->smallest >= 0         ? TW_FLIPS
                                                    : TW_ROUNDED;
    if (found.disparity < least) return SAME;
    keep_counterexample(t, c, inputs, found, NULL);
    return DIFFERENT;
}

static void run_case(trying *t, tw_case *c) {
    tw_tensors inputs[MOST_RANKS] = {{0}};
    const tw_values end = tw_side_attends(&c->after) ? TW_VALUES_HUGE : TW_VALUES_COUNT;
    result first = run_values(t, c, TW_VALUES_ORDINARY, inputs), last = first;
    for (tw_values values = TW_VALUES_ORDINARY + 1;
         first == SAME && last != DIFFERENT && values < end; values++)
        last = run_values(t, c, values, inputs);
    t->passed += first == SAME && last != DIFFERENT;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        tw_tensors_free(&inputs[rank]);
}

static bool communicates(const tw_rule *rule) {
    for (int i = 0; i < rule->pattern.count; i++)
        if (rule->pattern.items[i].op->traits & TW_TRAIT_COLLECTIVE) return true;
    return false;
}

/* Most guesses for a rule with examples come to nothing, so they get most of the tries. */
static void try_case(trying *t, int scale, int ranks) {
    static const tw_dtype DTYPES[] = {TW_BF16, TW_F32, TW_F16};
    const tw_rule *rule = t->rule;
    tw_case c = {.seed = tw_random(&t->seed),
                 .scale = scale,
                 .dtype = TW_PICK(&t->seed, DTYPES),
                 .ranks = communicates(rule) ? ranks : 1};
    const int example = t->tries++ % 8 == 0 && rule->examples.count > 0
                            ? tw_random_below(&t->seed, rule->examples.count)
                            : -1;
    bool made = rule->traced ? tw_traced_case(t->checker, rule->traced, &c)
                : example >= 0
                    ? tw_example_case(t->checker, rule, rule->examples.items[example], &c)
                    : tw_guess_case(t->checker, rule, &c);
    t->effort += c.effort * (rule->traced ? EFFORT_PER_TRIAL * 2 / 3 : 1);
    if (made)
        run_case(t, &c);
    else if (example >= 0 || rule->examples.count == 0)
        note_obstacle(t, &c.refusal);
    tw_side_free(&c.before);
    tw_side_free(&c.after);
}

static const char *find_unrunnable(const tw_checker *checker, const tw_rule *rule) {
    const tw_check_host *host = checker->settings->host;
    for (int i = -rule->pattern.count; i < rule->replacement.count && !rule->traced; i++) {
        const tw_foreign *call =
            (i < 0 ? rule->pattern.items[-1 - i] : rule->replacement.items[i]).foreign;
        if (call && !(host && host->signature(host->context, call->name))) return call->name;
    }
    return NULL;
}

static bool may_go_on(const trying *t, int trials) {
    return !tw_failed(t->checker->error) && t->tries / TRIES_PER_TRIAL < trials &&
           t->effort / EFFORT_PER_TRIAL < trials;
}

static void check_rule(tw_checker *checker, const tw_rule *rule) {
    const tw_check_settings *settings = checker->settings;
    const int trials =
        settings->trials ? settings->trials : DEFAULT_TRIALS / (communicates(rule) ? 3 : 1);
    trying t = {checker, rule,
                tw_hash_mix(settings->seed, tw_hash_bytes(rule->name, strlen(rule->name))),
                .smallest = -1};
    const char *unrunnable = find_unrunnable(checker, rule);
    while (!unrunnable && t.smallest < 0 && t.passed < trials && may_go_on(&t, trials))
        try_case(&t, t.passed ? t.passed % 3 : t.tries % 3, 2 * t.passed < trials ? 2 : MOST_RANKS);
    const int passed = t.passed;
    for (t.tries = t.effort = 0;
         t.smallest > SMALL && t.passed - passed < 4 * trials && may_go_on(&t, 1 + trials / 6);)
        try_case(&t, 0, 2);

    tw_text *detail = &t.counterexample;
    if (unrunnable)
        tw_text_printf(detail, "it calls %s, which %s", unrunnable,
                       settings->host ? "is no operator that the host has"
                                      : "only a host can run: use tensorweld.check in Python");
    else if (t.smallest < 0 && passed == 0 && tw_failed(&t.obstacle))
        tw_text_printf(detail, "no case was found in which it applies and runs; in the last, %s",
                       t.obstacle.message);
    else if (t.smallest < 0 && passed == 0)
        tw_text_add(detail,
                    "no types were found that fit its pattern and guards; give it an example");
    tw_checker_find(checker, rule->name,
                    t.smallest >= 0 ? TW_REFUTED
                    : passed        ? TW_PASSED
                                    : TW_UNCHECKED,
                    passed + (t.smallest >= 0), detail);
}

static bool is_chosen(const tw_check_settings *settings, const tw_rule *rules, int index) {
    const tw_rule *rule = &rules[index];
    for (int i = 0; i < index && rule->traced; i++)
        if (!strcmp(rules[i].name, rule->name)) return false; /* another outline of it */
    if (!settings->rule) return rule->is_builtin == settings->builtin;
    const size_t length = strlen(settings->rule);
    return !strncmp(rule->name, settings->rule, length) &&
           (!rule->name[length] || rule->name[length] == '.');
}

tw_check *tw_check_rules(tw_engine *engine, const tw_check_settings *settings, tw_error *error) {
    tw_checker checker;
    const tw_rule_set *set = &engine->pipeline.rules;
    if (!tw_checker_open(&checker, settings, error)) return NULL;
    for (int i = 0; i < set->rules.count && !tw_failed(error); i++)
        if (is_chosen(checker.settings, set->rules.items, i))
            check_rule(&checker, &set->rules.items[i]);
    if (checker.settings->rule && !tw_check_finding(checker.check, 0))
        tw_error_set(error, TW_ERROR_OPTION, "there is no rule '%s' to check",
                     checker.settings->rule);
    return tw_checker_close(&checker);
}
