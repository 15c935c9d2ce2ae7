/* Finding devices by name: the built-in ones, and the user's. */
#include <dirent.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "engine/engine.h"

static const char HOST[] = "host", FALLBACK[] = "generic-cpu";

/* As the XDG Base Directory Specification has it, a relative path counts as none. */
static bool add_folder(tw_text *text) {
    const char *config = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    const bool has_config = config && *config == '/';
    if (!has_config && !(home && *home)) return false;
    tw_text_printf(text, "%s%s/tensorweld/devices", has_config ? config : home,
                   has_config ? "" : "/.config");
    return true;
}

char *tw_device_folder(tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    if (add_folder(&text)) return tw_text_finish(&text, error);
    tw_error_set(error, TW_ERROR_INPUT, "neither XDG_CONFIG_HOME nor HOME is set");
    return NULL;
}

static bool read_file(const char *path, tw_device *device, tw_error *error) {
    size_t length;
    char *text = tw_read_file(path, &length, error);
    const bool is_read = text && tw_device_read(text, length, path, device, error);
    free(text);
    return is_read;
}

/* False, and no error, if the user has none of that name. */
static bool find_own(const char *name, tw_device *device, tw_error *error) {
    char path[PATH_MAX];
    tw_text text = tw_text_over(path, sizeof path);
    if (strchr(name, '/') || !add_folder(&text)) return false;
    tw_text_printf(&text, "/%s" TW_DEVICE_ENDING, name);
    return access(path, F_OK) == 0 && read_file(path, device, error);
}

static int is_device_file(const struct dirent *entry) {
    const char *dot = strrchr(entry->d_name, '.');
    return dot && dot > entry->d_name && !strcmp(dot, TW_DEVICE_ENDING);
}

static void list_own(tw_text *names) {
    char folder[PATH_MAX];
    struct dirent **entries = NULL;
    const int count = add_folder((tw_text[]){tw_text_over(folder, sizeof folder)})
                          ? scandir(folder, &entries, is_device_file, alphasort)
                          : 0;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        tw_text_printf(names, "%.*s, ", (int)(strrchr(name, '.') - name), name);
        free(entries[i]);
    }
    free(entries);
}

static bool refuse_name(const char *name, tw_error *error) {
    char known[800];
    tw_text text = tw_text_over(known, sizeof known);
    tw_list_builtin_devices(&text);
    list_own(&text);
    if (!strcmp(name, HOST))
        return tw_fail(error, TW_ERROR_OPTION,
                       "this machine is not yet the device 'host': run 'tensorweld calibrate', or "
                       "choose one of %sor a file",
                       known);
    return tw_fail(error, TW_ERROR_OPTION, "unknown device '%.100s': choose one of %sor a file%s",
                   name, known,
                   strstr(known, " host,") ? "" : "; 'tensorweld calibrate' adds host");
}

bool tw_find_device(const char *name, tw_device *device, tw_error *error) {
    if (!name)
        return find_own(HOST, device, error) ||
               (!tw_failed(error) && tw_builtin_device(FALLBACK, device, error));
    if (tw_builtin_device(name, device, error) || find_own(name, device, error)) return true;
    if (tw_failed(error)) return false;
    const bool is_path =
        strchr(name, '/') || strstr(name, TW_DEVICE_ENDING) || access(name, F_OK) == 0;
    return is_path ? read_file(name, device, error) : refuse_name(name, error);
}

tw_device *tw_device_load(const char *name, tw_error *error) {
    tw_error_clear(error);
    tw_device device;
    return tw_find_device(name ? name : HOST, &device, error) ? tw_device_copy(&device, error)
                                                              : NULL;
}

tw_device *tw_device_parse(const char *text, size_t length, const char *file_name,
                           tw_error *error) {
    tw_error_clear(error);
    tw_device device;
    return tw_device_read(text, length, file_name, &device, error) ? tw_device_copy(&device, error)
                                                                   : NULL;
}

tw_device *tw_device_copy(const tw_device *device, tw_error *error) {
    tw_device *copy = malloc(sizeof *copy);
    if (!copy) return tw_no_memory(error);
    *copy = *device;
    return copy;
}

void tw_device_free(tw_device *device) {
    free(device);
}

char *tw_device_print(const tw_device *device, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_device_write(&text, device);
    return tw_text_finish(&text, error);
}
