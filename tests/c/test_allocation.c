/* Each allocation of a whole use of the API fails in turn. The linker sends the library's calls
 * here; its worker threads make none. */
#include "helpers.h"
#include "paged_decoder.h"
#include "toy_decoder.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

static struct {
    int made, failing; /* the allocation of that number fails, counting from 1 */
    int live;
    bool refuses_threads;
} heap;

#define WRAP(result, name, ...)                                                                    \
    result real_##name(__VA_ARGS__) __asm__("__real_" #name);                                      \
    result wrapped_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                   \
    result wrapped_##name(__VA_ARGS__)

static bool grant(int new_blocks) {
    if (++heap.made == heap.failing) return false;
    heap.live += new_blocks;
    return true;
}

WRAP(void *, malloc, size_t bytes) {
    return grant(1) ? real_malloc(bytes) : NULL;
}

WRAP(void *, calloc, size_t count, size_t size) {
    return grant(1) ? real_calloc(count, size) : NULL;
}

WRAP(void *, realloc, void *block, size_t bytes) {
    return grant(!block) ? real_realloc(block, bytes) : NULL;
}

WRAP(void *, aligned_alloc, size_t alignment, size_t bytes) {
    return grant(1) ? real_aligned_alloc(alignment, bytes) : NULL;
}

WRAP(char *, strdup, const char *string) {
    return grant(1) ? real_strdup(string) : NULL;
}

WRAP(char *, strndup, const char *string, size_t length) {
    return grant(1) ? real_strndup(string, length) : NULL;
}

WRAP(void, free, void *block) {
    heap.live -= block != NULL;
    real_free(block);
}

/* Each counts as a block, since a mapping may be given back in parts. */
static int pages_of(size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (int)((bytes + page - 1) / page);
}

WRAP(void *, mmap, void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    return grant(pages_of(bytes)) ? real_mmap(at, bytes, protection, flags, file, offset)
                                  : MAP_FAILED;
}

WRAP(int, munmap, void *at, size_t bytes) {
    heap.live -= pages_of(bytes);
    return real_munmap(at, bytes);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes,
     void *(*work)(void *), void *argument) {
    return heap.refuses_threads ? EAGAIN : real_pthread_create(thread, attributes, work, argument);
}

typedef struct fixture {
    const char *scheme;
    temporary graph, rules;
    call expected, actual;
} fixture;

static void prepare(fixture *f, const char *scheme) {
    f->scheme = scheme;
    f->graph = temporary_file(DECODER);
    f->rules = temporary_file("rule missed { y = add(a, b) where rank(a) == 0 } => { y = a }");
    tw_engine *engine = ENGINE({"threads", "1"}, {"quantize", scheme});
    tw_graph *graph = graph_of(DECODER);
    tw_program *program = program_of(engine, DECODER);
    REQUIRE(call_prepare(&f->expected, graph, program, &(int64_t){8}));
    REQUIRE(call_prepare(&f->actual, graph, program, &(int64_t){8}));
    for (int i = 0; i < f->actual.input_count; i++)
        f->actual.tensors[i].identity = (uint64_t)i + 1;
    assert_true(call_run(&f->expected, program, NULL, &(tw_error){0}));
    tw_program_free(program);
    tw_graph_free(graph);
    tw_engine_free(engine);
}

static void release(fixture *f) {
    unlink(f->graph.path);
    unlink(f->rules.path);
    call_free(&f->expected);
    call_free(&f->actual);
}

/* A step that fails must say why, and must leave everything fit for a second try. */
#define STEP(succeeds)                                                                             \
    while (!(succeeds)) {                                                                          \
        assert_error(&error, TW_ERROR_MEMORY, "out of memory");                                    \
        assert_int_equal(++failures, 1);                                                           \
    }

/* Returns how many steps failed. */
static int use_everything(const fixture *f, const char *threads) {
    const tw_option options[] = {{"threads", threads},
                                 {"rules", f->rules.path},
                                 {"disable", "muls_add"},
                                 {"quantize", f->scheme}};
    const tw_tensor *output = &f->actual.tensors[f->actual.input_count];
    tw_tensor_set(output, 0, 12345);
    int failures = 0;
    tw_error error;
    tw_engine *engine;
    tw_graph *graph;
    tw_program *program;
    tw_report *report;
    char *texts[4];
    STEP(engine = tw_engine_create(options, TW_COUNT_OF(options), &error))
    STEP(graph = tw_graph_load(f->graph.path, &error))
    STEP(program = tw_compile(engine, graph, &error))
    STEP(call_run(&f->actual, program, NULL, &error))
    STEP(report = tw_program_report(program, 8, &error))
    STEP(texts[0] = tw_graph_print(graph, &error))
    STEP(texts[1] = tw_program_print(program, 8, "recognise", &error))
    STEP(texts[2] = tw_report_text(report, &error))
    STEP(texts[3] = tw_report_json(report, &error))
    assert_true(call_same_bits(&f->expected, &f->actual));
    for (int i = 0; i < TW_COUNT_OF(texts); i++)
        free(texts[i]);
    tw_report_free(report);
    tw_program_free(program);
    tw_graph_free(graph);
    tw_engine_free(engine);
    return failures;
}

static void every_failure_is_reported_and_leaks_nothing(void **state) {
    fixture f;
    prepare(&f, *state);
    const int live = heap.live;
    heap.made = 0;
    assert_int_equal(use_everything(&f, "1"), 0);
    const int allocations = heap.made;
    assert_true(allocations > 20);
    for (heap.failing = 1; heap.failing <= allocations; heap.failing++) {
        heap.made = 0;
        assert_int_equal(use_everything(&f, "1"), 1);
        assert_int_equal(heap.live, live);
    }
    heap.failing = 0;
    release(&f);
}

/* Returns how many steps failed. The second step makes the cache and the sequences grow. */
static int use_a_decoder(const tw_model *model) {
    static const int64_t tokens[2 * 300];
    int failures = 0;
    tw_error error;
    tw_engine *engine;
    tw_decoder *decoder;
    STEP(engine = tw_engine_create(&(tw_option){"threads", "1"}, 1, &error))
    STEP(decoder = tw_decoder_create(engine, model, &error))
    STEP(tw_decoder_reset(decoder, 2, &error))
    STEP(tw_decoder_step(decoder, tokens, 2, &error))
    STEP(tw_decoder_step(decoder, tokens, 300, &error))
    assert_floats(tw_decoder_logits(decoder, 1), 301 * 151, 302);
    tw_decoder_free(decoder);
    tw_engine_free(engine);
    return failures;
}

static void a_decoder_reports_failures_and_leaks_nothing(void **state) {
    (void)state;
    tw_model *model = toy_decoder();
    const int live = heap.live;
    heap.made = 0;
    assert_int_equal(use_a_decoder(model), 0);
    const int allocations = heap.made;
    for (heap.failing = 1; heap.failing <= allocations; heap.failing++) {
        heap.made = 0;
        assert_int_equal(use_a_decoder(model), 1);
        assert_int_equal(heap.live, live);
    }
    heap.failing = 0;
    tw_model_free(model);
}

/* A request may end with the failure, and a prefix may go unkept. Returns the tokens that came. */
static int use_a_generator(tw_engine *engine, const tw_model *model) {
    static const int64_t prompt[70];
    const tw_request request = {.prompt = prompt, .prompt_length = 70, .max_new_tokens = 2};
    tw_error error;
    tw_generator *generator = tw_generator_create(
        engine, model, &(tw_generator_settings){.cache_bytes = 1 << 20}, &error);
    int tokens = 0;
    for (int i = 0; generator && i < 4 && !error.status; i++) {
        int64_t count = 0;
        if (i % 2 == 0 && !tw_generator_submit(generator, &request, &error)) break;
        tw_generator_step(generator, NULL, &error);
        const tw_event *event = tw_generator_events(generator, &count);
        if (count > 0 && event->error) error = *event->error;
        tokens += count > 0 && !event->error;
    }
    assert_int_equal(error.status, tokens == 4 ? TW_OK : TW_ERROR_MEMORY);
    tw_generator_free(generator);
    return tokens;
}

static void a_generator_reports_failures_and_leaks_nothing(void **state) {
    (void)state;
    tw_model *model = paged_decoder(1);
    tw_engine *engine = ENGINE({"threads", "1"});
    use_a_generator(engine, model); /* the engine keeps its weights and its workspace */
    const int live = heap.live;
    heap.made = 0;
    assert_int_equal(use_a_generator(engine, model), 4);
    const int allocations = heap.made;
    for (heap.failing = 1; heap.failing <= allocations; heap.failing++) {
        heap.made = 0;
        use_a_generator(engine, model);
        assert_int_equal(heap.live, live);
    }
    heap.failing = 0;
    tw_engine_free(engine);
    tw_model_free(model);
}

/* Returns how many steps failed. */
static int use_the_toolkit(void) {
    static const char RULES[] = "rule wrong { y = exp(x) } => { y = neg(x) }";
    static const char GRAPH[] =
        "graph { input x: f32[2] y = exp(x) z = mul(y, 2) w = add(z, x) return w }";
    const tw_edit_request request = {GRAPH, strlen(GRAPH), .wants_page = true};
    const tw_tensor input = TENSOR(((float[]){1, 2}), TW_F32, 2);
    int failures = 0;
    tw_error error;
    tw_engine *engine;
    tw_edits *edits;
    tw_graph *graph;
    tw_check *checks[2];
    STEP(engine = tw_engine_create(&(tw_option){"threads", "1"}, 1, &error))
    STEP(tw_engine_add_rules(engine, RULES, strlen(RULES), "mine", &error))
    STEP(edits = tw_engine_edit(engine, &request, &error))
    STEP(graph = tw_graph_parse(GRAPH, strlen(GRAPH), "graph", &error))
    STEP(checks[0] = tw_check_rules(engine, &(tw_check_settings){.trials = 1}, &error))
    STEP(checks[1] = tw_check_graph(engine, graph, &input, 1, NULL, &error))
    for (int i = 0; i < TW_COUNT_OF(checks); i++) {
        assert_int_equal(tw_check_finding(checks[i], 0)->verdict, TW_REFUTED);
        tw_check_free(checks[i]);
    }
    tw_graph_free(graph);
    tw_edits_free(edits);
    tw_engine_free(engine);
    return failures;
}

/* Every seventh allocation, since a check makes very many. */
static void the_toolkit_reports_failures_and_leaks_nothing(void **state) {
    (void)state;
    const int live = heap.live;
    heap.made = 0;
    assert_int_equal(use_the_toolkit(), 0);
    const int allocations = heap.made;
    for (heap.failing = 1; heap.failing <= allocations; heap.failing += 7) {
        heap.made = 0;
        assert_int_equal(use_the_toolkit(), 1);
        assert_int_equal(heap.live, live);
    }
    heap.failing = 0;
}

/* Returns how many steps failed. The step does not fit, so that other values of tp are tried. */
static int use_an_estimator(void) {
    static const char DEVICE[] = "like = \"h200\"  memory_gb = 0.00005";
    static const char GRAPH[] =
        "graph { symbol n = 4  input h: bf16[n, 64]  repeat 5 { param up: bf16[64, 64] "
        "param down: bf16[64, 64]  x = rms_norm(h, none, 1e-5)  x = linear(x, up)  x = silu(x) "
        "x = linear(x, down)  h = add(h, x) }  return h }";
    int failures = 0;
    tw_error error;
    tw_step_case step = {.quantize = "w8a8", .tp = 2, .tokens = 64, .weighs_fusions = true};
    tw_device *device;
    tw_graph *graph;
    tw_estimator *estimator;
    tw_estimate *estimate;
    tw_report *report;
    char *texts[3];
    STEP(step.device = device = tw_device_parse(DEVICE, strlen(DEVICE), "mine", &error))
    STEP(graph = tw_graph_parse(GRAPH, strlen(GRAPH), "graph", &error))
    STEP(estimator = tw_estimator_create(graph, &(tw_option){"sp_threshold", "auto"}, 1, &error))
    STEP(estimate = tw_estimator_step(estimator, &step, &error))
    STEP(report = tw_estimator_report(estimator, &step, &error))
    STEP(texts[0] = tw_estimator_trace(estimator, &step, &error))
    STEP(texts[1] = tw_estimate_json(estimate, report, &error))
    STEP(texts[2] = tw_sweep_csv(&estimate, 1, &error))
    assert_true(estimate->excess_bytes > 0 && estimate->least_tp > 2);
    for (int i = 0; i < TW_COUNT_OF(texts); i++)
        free(texts[i]);
    tw_report_free(report);
    tw_estimate_free(estimate);
    tw_estimator_free(estimator);
    tw_graph_free(graph);
    tw_device_free(device);
    return failures;
}

static void an_estimator_reports_failures_and_leaks_nothing(void **state) {
    (void)state;
    const int live = heap.live;
    heap.made = 0;
    assert_int_equal(use_an_estimator(), 0);
    const int allocations = heap.made;
    for (heap.failing = 1; heap.failing <= allocations; heap.failing += 7) {
        heap.made = 0;
        assert_int_equal(use_an_estimator(), 1);
        assert_int_equal(heap.live, live);
    }
    heap.failing = 0;
}

static void a_run_needs_no_threads(void **state) {
    (void)state;
    fixture f;
    prepare(&f, "none");
    heap.refuses_threads = true;
    assert_int_equal(use_everything(&f, "4"), 0);
    heap.refuses_threads = false;
    release(&f);
}

static void a_second_run_allocates_nothing(void **state) {
    (void)state;
    fixture f;
    prepare(&f, "none");
    tw_engine *engine = ENGINE({"threads", "2"});
    tw_program *program = program_of(engine, DECODER);
    tw_error error;
    assert_true(call_run(&f.actual, program, NULL, &error));
    heap.made = 0;
    assert_true(call_run(&f.actual, program, NULL, &error));
    assert_int_equal(heap.made, 0);
    tw_program_free(program);
    tw_engine_free(engine);
    release(&f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_failure_is_reported_and_leaks_nothing, "none"),
        cmocka_unit_test_prestate(every_failure_is_reported_and_leaks_nothing, "w4a8"),
        cmocka_unit_test(a_generator_reports_failures_and_leaks_nothing),
        cmocka_unit_test(a_decoder_reports_failures_and_leaks_nothing),
        cmocka_unit_test(the_toolkit_reports_failures_and_leaks_nothing),
        cmocka_unit_test(an_estimator_reports_failures_and_leaks_nothing),
        cmocka_unit_test(a_run_needs_no_threads),
        cmocka_unit_test(a_second_run_allocates_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
