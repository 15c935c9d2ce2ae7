/* Writing a file whole, or not at all. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"

static bool cannot_write(const output_file *out, int cause, tw_error *error) {
    return fail(error, TW_ERROR_INPUT, "cannot write %s: %s", out->path, strerror(cause));
}

bool output_open(output_file *out, const char *path, tw_error *error) {
    *out = (output_file){.path = path};
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on files' sizes fails the write instead */
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && !S_ISREG(status.st_mode)) {
        out->stream = fopen(path, "wbe");
        return out->stream || cannot_write(out, errno, error);
    }
    if (!realpath(path, out->target)) snprintf(out->target, sizeof out->target, "%s", path);
    const char *slash = strrchr(out->target, '/');
    if (snprintf(out->temporary, sizeof out->temporary, "%.*s.tensorweld-%d.partial",
                 slash ? (int)(slash + 1 - out->target) : 0, out->target,
                 (int)getpid()) >= (int)sizeof out->temporary)
        return cannot_write(out, ENAMETOOLONG, error);
    out->stream = fopen(out->temporary, "wbxe");
    if (out->stream && exists) fchmod(fileno(out->stream), status.st_mode & 0777);
    return out->stream || cannot_write(out, errno, error);
}

bool output_commit(output_file *out, tw_error *error) {
    bool renames = *out->temporary != '\0';
    bool written = fflush(out->stream) == 0 && !ferror(out->stream) &&
                   (!renames || fsync(fileno(out->stream)) == 0);
    int cause = errno;
    bool closed = fclose(out->stream) == 0;
    if (written && closed && (!renames || rename(out->temporary, out->target) == 0)) return true;
    if (written) cause = errno;
    if (renames) unlink(out->temporary);
    return cannot_write(out, cause, error);
}

bool output_text(const char *path, char *text, tw_error *error) {
    output_file out;
    const bool opened = text && output_open(&out, path, error);
    if (opened) fputs(text, out.stream);
    free(text);
    return opened && output_commit(&out, error);
}
