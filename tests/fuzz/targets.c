#include "targets.h"

#include <stdio.h>
#include <stdlib.h>

#include "cli/safetensors.h"
#include "cost/device.h"
#include "import/aten.h"
#include "import/pt2/reader.h"
#include "passes/pipeline.h"

static void require(bool holds, const char *property, const tw_error *error) {
    if (holds) return;
    fprintf(stderr, "this does not hold: %s\n%s\n", property, error->message);
    abort();
}

static bool settle(bool accepted, const tw_error *error) {
    require(accepted ? !tw_failed(error) : tw_failed(error) && *error->message,
            "there is a message if, and only if, the input is refused", error);
    return accepted;
}

static bool import_and_verify(void *graph) {
    tw_error error = {0};
    require(tw_graph_verify(graph, &error), "the graph verifies", &error);
    tw_import_aten(graph);
    require(tw_graph_verify(graph, &error), "the imported graph verifies", &error);
    return true;
}

/* Programs copy a graph through its text. */
static void check_graph(tw_graph *graph) {
    enum { MOST_NODES = 5000 }; /* `repeat` can make a million, which only slows the search */
    tw_error error;
    if (graph->node_count > MOST_NODES) return;
    char *text = tw_graph_print(graph, &error);
    require(text, "the graph prints", &error);
    tw_graph *copy = tw_graph_parse(text, strlen(text), "printed", &error);
    if (!copy) fputs(text, stderr);
    require(copy, "the printed graph parses", &error);
    char *again = tw_graph_print(copy, &error);
    require(again && !strcmp(text, again), "the copy prints the same", &error);
    tw_arena_try(&copy->arena, import_and_verify, copy, &error);
    free(text);
    free(again);
    tw_graph_free(copy);
}

bool try_ir(const char *data, size_t size) {
    tw_error error;
    tw_graph *graph = tw_graph_parse(data, size, "input", &error);
    bool accepted = settle(graph != NULL, &error);
    if (graph) check_graph(graph);
    tw_graph_free(graph);
    return accepted;
}

bool try_rules(const char *data, size_t size) {
    tw_error error = {0};
    tw_pipeline pipeline = {0};
    bool accepted = tw_pipeline_add_rules(&pipeline, data, size, "input", &error);
    tw_pipeline_free(&pipeline);
    return settle(accepted, &error);
}

bool try_device(const char *data, size_t size) {
    tw_error error = {0};
    tw_device device, copy;
    if (!settle(tw_device_read(data, size, "input", &device, &error), &error)) return false;
    tw_text text = {0};
    tw_device_write(&text, &device);
    require(tw_device_read(text.data, text.length, "printed", &copy, &error),
            "the printed device parses", &error);
    require(tw_device_fingerprint(&copy) == tw_device_fingerprint(&device) &&
                !strcmp(copy.name, device.name),
            "the copy is equal", &error);
    free(text.data);
    return true;
}

bool try_pt2(const char *data, size_t size) {
    tw_error error = {0};
    tw_model model = {.graph = tw_graph_create(&error)};
    tw_reader reader = {.model = &model, .error = &error};
    for (int i = 0; i < TW_PT2_DOCUMENTS && size > 0; i++) {
        const char *end = memchr(data, '\n', size);
        size_t length = end ? (size_t)(end + 1 - data) : size;
        char *text = malloc(length);
        require(text, "there is memory", &error);
        reader.documents[i] =
            (tw_document){.name = "input", .text = memcpy(text, data, length), .length = length};
        data += length;
        size -= length;
    }
    bool accepted = tw_reader_try(&reader, tw_read_payloads) &&
                    tw_reader_try(&reader, tw_read_program) &&
                    tw_reader_try(&reader, tw_place_weights);
    tw_reader_free(&reader);
    if (settle(accepted, &error)) check_graph(model.graph);
    tw_graph_free(model.graph);
    return accepted;
}

bool try_safetensors(const char *data, size_t size) {
    tw_error error = {0};
    tensor_file file = {0};
    bool accepted = settle(safetensors_parse(data, size, &file, &error), &error);
    for (int i = 0; accepted && i < file.count; i++) {
        const tw_tensor *tensor = &file.tensors[i].tensor;
        size_t start = (size_t)((const char *)tensor->data - data);
        require(start <= size && bytes_of(tensor) <= size - start, "a tensor lies within the file",
                &error);
    }
    safetensors_close(&file);
    return accepted;
}
