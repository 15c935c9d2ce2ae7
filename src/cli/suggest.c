/* tensorweld suggest. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"

/* People edit these files, so one that holds something else is left as it is. */
static bool write_file(const char *folder, const char *format, const char *name, const char *text,
                       tw_error *error) {
    char file[NAME_MAX], path[PATH_MAX];
    snprintf(file, sizeof file, format, name);
    if (snprintf(path, sizeof path, "%s/%s", folder, file) >= PATH_MAX)
        return fail(error, TW_ERROR_OPTION, "the folder's name is too long");
    FILE *old = fopen(path, "rb");
    if (!old) {
        char *copy = strdup(text);
        return copy ? output_text(path, copy, error)
                    : fail(error, TW_ERROR_MEMORY, "out of memory");
    }
    int next;
    while ((next = getc(old)) != EOF && *text && next == (unsigned char)*text)
        text++;
    fclose(old);
    return (next == EOF && !*text) ||
           fail(error, TW_ERROR_INPUT,
                "%s holds something else: remove it, or choose another folder", path);
}

static bool write_files(const tw_suggestions *suggestions, const char *folder, tw_error *error) {
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return fail(error, TW_ERROR_INPUT, "cannot make the folder %s: %s", folder,
                    strerror(errno));
    const tw_suggestion *each;
    for (int i = 0; (each = tw_suggestion_at(suggestions, i)); i++)
        if (!write_file(folder, "%s.rules", each->name, each->rules, error) ||
            !write_file(folder, "%s.py", each->name, each->kernel, error) ||
            !write_file(folder, "test_%s.py", each->name, each->test, error))
            return false;
    return true;
}

static bool suggest(tw_estimator *estimator, const invocation *call, tw_error *error) {
    if (call->sweep.case_count > 1)
        return fail(error, TW_ERROR_OPTION, "suggest takes one case, and no lists");
    const tw_step_case step = case_at(&call->sweep, 0);
    tw_suggestions *found = tw_estimator_suggest(estimator, &step, error);
    const bool is_done =
        found && (!call->output_path || write_files(found, call->output_path, error)) &&
        print_and_free((call->json ? tw_suggestions_json : tw_suggestions_text)(found, error),
                       call->json);
    tw_suggestions_free(found);
    return is_done;
}

bool command_suggest(invocation *call, tw_error *error) {
    return with_estimator(call, suggest, error);
}
