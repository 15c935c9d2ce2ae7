/* Loading files, of either kind. */

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/file.h"
#include "import/pt2/pt2.h"
#include "runtime/system.h"
#include "tensorweld/tensorweld.h"

const char *tw_available_feature(int index) {
    if (tw_pt2_is_built_in() && index-- == 0) return "pt2";
#ifdef TW_HAVE_HWLOC
    if (index == 0) return "hwloc";
#endif
    return NULL;
}

/* By its name, or else by its first bytes. A pipe can be read only once, and is taken for text. */
static bool is_archive(const char *path) {
    const char *ending = strrchr(path, '.');
    if (ending && !strcmp(ending, ".pt2")) return true;
    struct stat status;
    char magic[4];
    int file =
        stat(path, &status) == 0 && S_ISREG(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return false;
    bool is_zip = read(file, magic, sizeof magic) == sizeof magic && !memcmp(magic, "PK\3\4", 4);
    close(file);
    return is_zip;
}

static bool load_archive(tw_model *model, int threads, tw_error *error) {
    model->graph = tw_graph_create(error);
    bool loaded = model->graph && tw_pt2_load(model, model->path, threads, error);
    if (!loaded) tw_error_prefix(error, "%s: ", model->path);
#ifdef __GLIBC__
    malloc_trim(0); /* the JSON took megabytes in small blocks, which the heap would keep */
#endif
    return loaded;
}

static bool load_text(tw_model *model, tw_error *error) {
    size_t length;
    char *text = tw_read_file(model->path, &length, error);
    model->graph = text ? tw_graph_parse(text, length, model->path, error) : NULL;
    free(text);
    return model->graph != NULL;
}

/* Outputs and stored inputs go into one file, so no output may have the name of either. */
static const char *unique_name(tw_arena *arena, tw_table *taken, const char *wish) {
    int **repeats = (int **)tw_table_named(arena, taken, wish, strlen(wish));
    if (!*repeats) return *repeats = TW_NEW(arena, int, 1), wish;
    size_t capacity = strlen(wish) + 16;
    char *name = TW_NEW(arena, char, capacity);
    tw_text_printf((tw_text[]){tw_text_over(name, capacity)}, "%s.%d", wish, ++**repeats);
    return unique_name(arena, taken, name);
}

static bool name_edges(void *context) {
    tw_model *model = context;
    tw_graph *graph = model->graph;
    tw_table taken = {0};
    model->path = tw_arena_strdup(&graph->arena, model->path);
    for (int i = 0; i < graph->inputs.count; i++) {
        if (!model->archive)
            TW_PUSH(&graph->arena, model->inputs,
                    ((tw_model_input){.name = graph->inputs.items[i]->name}));
        if (tw_input_store(graph->inputs.items[i]))
            unique_name(&graph->arena, &taken, model->inputs.items[i].name);
    }
    for (int i = 0; i < graph->last->operand_count; i++) {
        const char *name = tw_operand(graph->last, i)->name;
        if (!model->archive) TW_PUSH(&graph->arena, model->output_names, name ? name : "output");
        model->output_names.items[i] =
            unique_name(&graph->arena, &taken, model->output_names.items[i]);
    }
    return true;
}

static tw_model *load(const char *path, int threads, tw_error *error) {
    tw_error_clear(error);
    tw_model *model = calloc(1, sizeof *model);
    if (!model) return tw_no_memory(error);
    model->path = path;
    if ((is_archive(path) ? load_archive(model, threads, error) : load_text(model, error)) &&
        tw_arena_try(&model->graph->arena, name_edges, model, error))
        return model;
    tw_model_free(model);
    return NULL;
}

tw_model *tw_model_load(const char *path, tw_error *error) {
    return load(path, tw_available_processors(), error);
}

tw_graph *tw_graph_load(const char *path, tw_error *error) {
    tw_model *model = load(path, 0, error);
    if (!model) return NULL;
    tw_graph *graph = model->graph;
    model->graph = NULL;
    tw_model_free(model);
    return graph;
}

void tw_model_free(tw_model *model) {
    if (!model) return;
    tw_archive_close(model->archive);
    tw_graph_free(model->graph);
    free(model);
}

/* Questions */

const tw_graph *tw_model_graph(const tw_model *model) {
    return model->graph;
}

const char *tw_model_input_name(const tw_model *model, int index) {
    return index >= 0 && index < model->inputs.count ? model->inputs.items[index].name : NULL;
}

const char *tw_model_output_name(const tw_model *model, int index) {
    return index >= 0 && index < model->output_names.count ? model->output_names.items[index]
                                                           : NULL;
}

const tw_tensor *tw_model_tensor(const tw_model *model, int index) {
    bool is_held = tw_model_input_name(model, index) && model->inputs.items[index].is_held;
    return is_held ? &model->inputs.items[index].tensor : NULL;
}

bool tw_model_check_sizes(const tw_model *model, const int64_t *symbols, tw_error *error) {
    tw_error_clear(error);
    return tw_check_guards(model->graph, symbols, error);
}

bool tw_model_check_inputs(const tw_model *model, const tw_tensor *inputs, int input_count,
                           tw_error *error) {
    tw_error_clear(error);
    int64_t *symbols = calloc((size_t)model->graph->sizes.symbols.count + 1, sizeof *symbols);
    bool fit = symbols ? tw_bind_symbols(model->graph, inputs, input_count, symbols, error)
                       : tw_fail_memory(error);
    free(symbols);
    return fit;
}

char *tw_model_extra_file(const tw_model *model, const char *name, size_t *length,
                          tw_error *error) {
    tw_error_clear(error);
    *length = 0;
    char member[1024];
    tw_text_printf((tw_text[]){tw_text_over(member, sizeof member)}, "extra/%s", name);
    char *data = model->archive ? tw_archive_read(model->archive, member, length, error) : NULL;
    if (tw_failed(error)) tw_error_prefix(error, "%s: ", model->path);
    return data;
}
