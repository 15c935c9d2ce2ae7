#include "helpers.h"

#include <unistd.h>

int random_below(uint64_t *seed, int bound) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (int)((*seed >> 33) % (uint64_t)bound);
}

void assert_ok(const tw_error *error) {
    if (error->status != TW_OK) STOP("%s", error->message);
}

void assert_error(const tw_error *error, tw_status status, const char *words) {
    if (error->status != status || !strstr(error->message, words))
        STOP("wanted status %d and \"%s\", not %d and \"%s\"", status, words, error->status,
             error->message);
}

static temporary name_pattern(void) {
    const char *folder = getenv("TMPDIR");
    temporary name;
    snprintf(name.path, sizeof name.path, "%s/tensorweld-XXXXXX", folder ? folder : "/tmp");
    return name;
}

temporary temporary_file(const char *text) {
    temporary name = name_pattern();
    int file = mkstemp(name.path);
    REQUIRE(file >= 0);
    assert_int_equal(write(file, text, strlen(text)), strlen(text));
    close(file);
    return name;
}

temporary temporary_folder(void) {
    temporary name = name_pattern();
    REQUIRE(mkdtemp(name.path));
    return name;
}

tw_engine *engine_of(const tw_option *options, int count) {
    tw_error error;
    tw_engine *engine = tw_engine_create(options, count, &error);
    assert_ok(&error);
    return engine;
}

int create_engine(void **state) {
    *state = engine_of(NULL, 0);
    return 0;
}

int free_engine(void **state) {
    tw_engine_free(*state);
    return 0;
}

tw_graph *graph_of(const char *text) {
    tw_error error;
    tw_graph *graph = tw_graph_parse(text, strlen(text), "test", &error);
    if (!graph) STOP("%s\n%s", error.message, text);
    return graph;
}

tw_program *program_of(tw_engine *engine, const char *text) {
    tw_error error;
    tw_graph *graph = graph_of(text);
    tw_program *program = tw_compile(engine, graph, &error);
    tw_graph_free(graph);
    assert_ok(&error);
    return program;
}

static size_t bytes_of(const tw_tensor *tensor) {
    return (size_t)tw_tensor_elements(tensor) * tw_dtype_size(tensor->dtype);
}

static void allocate(tw_tensor *tensor) {
    if (bytes_of(tensor) == 0) return;
    tensor->data = calloc(1, bytes_of(tensor));
    REQUIRE(tensor->data);
}

static void fill(const tw_tensor *tensor, int64_t first_integer, uint64_t seed) {
    int64_t width = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    for (int64_t i = 0, count = tw_tensor_elements(tensor); i < count; i++) {
        if (tensor->dtype == TW_BOOL)
            tw_tensor_set(tensor, i, random_below(&seed, 4));
        else if (tensor->dtype <= TW_I64)
            tw_tensor_set(tensor, i, (double)(first_integer + i % width));
        else
            tw_tensor_set(tensor, i, (random_below(&seed, 2000) - 999.5) / 1000);
    }
}

bool call_prepare(call *made, const tw_graph *graph, tw_program *program, const int64_t *symbols) {
    enum { MOST_BYTES = 1 << 22 };
    tw_error error;
    *made = (call){.input_count = tw_graph_input_count(graph),
                   .output_count = tw_graph_output_count(graph)};
    if (made->input_count + made->output_count > MOST_TENSORS) return false;
    bool suits = true;
    for (int i = 0; suits && i < made->input_count; i++) {
        tw_input_info info;
        suits = tw_graph_input(graph, i, symbols, &info, &error) &&
                bytes_of(&info.tensor) <= MOST_BYTES;
        if (!suits) break;
        made->tensors[i] = info.tensor;
        allocate(&made->tensors[i]);
        fill(&made->tensors[i], info.holds, (uint64_t)i);
    }
    tw_tensor *outputs = made->tensors + made->input_count;
    suits = suits &&
            tw_program_describe(program, made->tensors, made->input_count, outputs, NULL, &error);
    for (int i = 0; suits && i < made->output_count; i++) {
        suits = bytes_of(&outputs[i]) <= MOST_BYTES;
        if (suits) allocate(&outputs[i]);
    }
    if (!suits) call_free(made);
    return suits;
}

bool call_run(const call *made, tw_program *program, const tw_host *host, tw_error *error) {
    return tw_program_run(program, made->tensors, made->input_count,
                          made->tensors + made->input_count, made->output_count, host, error);
}

bool call_same_bits(const call *a, const call *b) {
    for (int i = 0; i < a->input_count + a->output_count; i++)
        if (a->tensors[i].data &&
            memcmp(a->tensors[i].data, b->tensors[i].data, bytes_of(&a->tensors[i])) != 0)
            return false;
    return true;
}

void call_free(call *made) {
    for (int i = 0; i < made->input_count + made->output_count; i++)
        free(made->tensors[i].data);
}

const char DECODER[] =
    "graph {\n"
    "  input h: bf16[1, t, 128]  input positions: i64[t]\n"
    "  input cosines: bf16[t, 32]  input sines: bf16[t, 32]\n"
    "  input cache: bf16[1, 2, 64, 32]\n"
    "  param norm: bf16[128]  param w_q: bf16[128, 128]  param w_k: bf16[64, 128]\n"
    "  param w_gate: bf16[384, 128]  param w_up: bf16[384, 128]\n"
    "  param w_down: bf16[128, 384]\n"
    "  x = rms_norm(h, norm, 1e-6)\n"
    "  q = linear(x, w_q)  q = reshape(q, [1, t, 4, 32])\n"
    "  q = permute(q, [0, 2, 1, 3])  q = rope(q, cosines, sines)\n"
    "  k = linear(x, w_k)  k = reshape(k, [1, t, 2, 32])\n"
    "  k = permute(k, [0, 2, 1, 3])\n"
    "  keys = scatter(cache, 2, positions, k)  store(cache, keys)\n"
    "  x = attention(q, keys, keys, causal=true)\n"
    "  x = permute(x, [0, 2, 1, 3])  x = reshape(x, [1, t, 128])\n"
    "  h = add(h, x)  x = rms_norm(h, norm, 1e-6)\n"
    "  gate = linear(x, w_gate)  gate = silu(gate)  up = linear(x, w_up)\n"
    "  x = mul(gate, up)  x = linear(x, w_down)  h = add(h, x)\n"
    "  return h\n"
    "}\n";
