/* What stands in for the reader where its libraries were not found. */
#include "import/pt2/pt2.h"

bool tw_pt2_is_built_in(void) {
    return false;
}

bool tw_pt2_load(tw_model *model, const char *path, int threads, tw_error *error) {
    (void)model, (void)path, (void)threads;
    return tw_fail(error, TW_ERROR_UNSUPPORTED,
                   "this tensorweld was built without Jansson and libzip, which .pt2 files need: "
                   "install libjansson-dev and libzip-dev (or jansson-devel and libzip-devel), and "
                   "build it again");
}

char *tw_archive_read(tw_archive *archive, const char *name, size_t *length, tw_error *error) {
    (void)archive, (void)name, (void)error;
    *length = 0;
    return NULL;
}

void tw_archive_close(tw_archive *archive) {
    (void)archive;
}
