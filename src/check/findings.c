/* A check's findings. */
#include <stdlib.h>

#include "check/checker.h"

struct tw_check {
    int count;
    tw_finding *findings; /* with their strings, on the heap */
};

static const char *const VERDICTS[] = {[TW_PASSED] = "passed",
                                       [TW_REFUTED] = "refuted",
                                       [TW_UNCHECKED] = "unchecked",
                                       [TW_PROVED] = "proved"};

bool tw_checker_open(tw_checker *checker, const tw_check_settings *settings, tw_error *error) {
    static const tw_check_settings DEFAULTS = {0};
    tw_error_clear(error);
    *checker = (tw_checker){.settings = settings ? settings : &DEFAULTS, .error = error};
    if (checker->settings->trials < 0 || !(checker->settings->tolerance >= 0))
        return tw_fail(error, TW_ERROR_OPTION, "trials and tolerance cannot be negative");
    checker->check = calloc(1, sizeof *checker->check);
    return checker->check || tw_fail_memory(error);
}

tw_check *tw_checker_close(tw_checker *checker) {
    for (int i = 0; i < checker->engine_count; i++)
        tw_engine_free(checker->engines[i]);
    if (!tw_failed(checker->error)) return checker->check;
    tw_check_free(checker->check);
    return NULL;
}

void tw_checker_find(tw_checker *checker, const char *rule, tw_verdict verdict, int trials,
                     tw_text *detail) {
    tw_check *check = checker->check;
    char *name = strdup(rule), *words = tw_text_finish(detail, checker->error);
    tw_finding *grown = realloc(check->findings, ((size_t)check->count + 1) * sizeof *grown);
    if (grown) check->findings = grown;
    if (grown && name && words) {
        grown[check->count++] = (tw_finding){name, verdict, trials, words};
        return;
    }
    free(name);
    free(words);
    (void)tw_fail_memory(checker->error);
}

void tw_check_free(tw_check *check) {
    if (!check) return;
    for (int i = 0; i < check->count; i++) {
        free((char *)check->findings[i].rule);
        free((char *)check->findings[i].detail);
    }
    free(check->findings);
    free(check);
}

const tw_finding *tw_check_finding(const tw_check *check, int index) {
    return index >= 0 && index < check->count ? &check->findings[index] : NULL;
}

char *tw_check_text(const tw_check *check, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    int counts[TW_COUNT_OF(VERDICTS)] = {0};
    for (int i = 0; i < check->count; i++) {
        const tw_finding *each = &check->findings[i];
        counts[each->verdict]++;
        tw_text_printf(&text, "%s: %s", VERDICTS[each->verdict], each->rule);
        if (each->verdict == TW_PASSED)
            tw_text_printf(&text, " (%d trial%s)", each->trials, each->trials == 1 ? "" : "s");
        tw_text_printf(&text, "%s%s\n", *each->detail ? ": " : "", each->detail);
    }
    if (counts[TW_PROVED]) tw_text_printf(&text, "%d proved, ", counts[TW_PROVED]);
    tw_text_printf(&text, "%d passed, %d refuted, %d unchecked\n", counts[TW_PASSED],
                   counts[TW_REFUTED], counts[TW_UNCHECKED]);
    return tw_text_finish(&text, error);
}

char *tw_check_json(const tw_check *check, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, "{\"findings\": [");
    for (int i = 0; i < check->count; i++) {
        const tw_finding *each = &check->findings[i];
        tw_text_printf(&text,
                       "%s{\"rule\": \"%s\", \"verdict\": \"%s\", \"trials\": %d, \"detail\": ",
                       i ? ", " : "", each->rule, VERDICTS[each->verdict], each->trials);
        tw_text_add_quoted(&text, each->detail);
        tw_text_add(&text, "}");
    }
    tw_text_add(&text, "]}");
    return tw_text_finish(&text, error);
}
