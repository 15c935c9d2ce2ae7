/* tensorweld calibrate: measures this machine, and stores it as the device "host". */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"

/* Only the user may enter a folder that this makes, as the XDG specification asks. */
static bool make_folders(char *path, tw_error *error) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (access(path, F_OK) != 0 && mkdir(path, 0700) != 0 && errno != EEXIST)
            return fail(error, TW_ERROR_INPUT, "cannot make %s: %s", path, strerror(errno));
        *slash = '/';
    }
    return true;
}

static bool find_place(char *path, size_t capacity, tw_error *error) {
    char *folder = tw_device_folder(error);
    if (!folder) return false;
    const bool fits = snprintf(path, capacity, "%s/host.device", folder) < (int)capacity;
    free(folder);
    return fits ? make_folders(path, error)
                : fail(error, TW_ERROR_INPUT, "the path of the devices' folder is too long");
}

bool command_calibrate(invocation *call, tw_error *error) {
    char place[PATH_MAX];
    const char *path = call->output_path ? call->output_path : place;
    for (int i = 0; i < call->option_count; i++)
        if (strcmp(call->options[i].key, "threads") != 0)
            return fail(error, TW_ERROR_OPTION, "calibrate takes --threads and --output, not --%s",
                        call->options[i].key);
    tw_engine *engine = tw_engine_create(call->options, call->option_count, error);
    tw_device *device = NULL;
    if (engine && (call->output_path || find_place(place, sizeof place, error))) {
        fprintf(stderr, "timing the %s kernels on %d threads; keep the machine idle\n",
                tw_engine_kernel_set(engine), tw_engine_threads(engine));
        device = tw_engine_measure_device(engine, error);
    }
    char *text = device ? tw_device_print(device, error) : NULL;
    if (text) fputs(text, stdout);
    const bool is_stored = output_text(path, text, error);
    if (is_stored) fprintf(stderr, "wrote %s\n", path);
    tw_device_free(device);
    tw_engine_free(engine);
    return is_stored;
}
