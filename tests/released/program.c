/* A program on the C headers of c18de31. It prints what it gets from each part of the library.
 * usage: program MODEL.pt2 DEVICE */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorweld/tensorweld.h>

static const char GRAPH[] = "tensorweld ir 1\n"
                            "graph {\n"
                            "  symbol rows = 2\n"
                            "  input x: f32[rows, 2]\n"
                            "  twice = add(x, x)\n"
                            "  out = neg(twice)\n"
                            "  return out\n"
                            "}\n";

static const char RULES[] = "tensorweld rules 1\n"
                            "rule doubled { sum = add(x, x)  out = neg(sum) } => {\n"
                            "  out = mul(x, -2)\n"
                            "}\n";

static tw_error error;

static void require(bool succeeded) {
    if (succeeded) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

static void run(tw_engine *engine, tw_graph *graph) {
    require(graph);
    tw_program *program = tw_compile(engine, graph, &error);
    require(program);
    float x[] = {1, 2, -3, 4}, y[4];
    tw_tensor input = tw_tensor_dense(x, TW_F32, 2, (int64_t[]){2, 2}), output;
    int64_t tokens;
    require(tw_program_describe(program, &input, 1, &output, &tokens, &error));
    output.data = y;
    require(tw_program_run(program, &input, 1, &output, 1, NULL, &error));
    printf("output: %s %g %g %g %g\n", tw_dtype_name(output.dtype), y[0], y[1], y[2], y[3]);

    tw_report *report = tw_program_report(program, tokens, &error);
    require(report);
    for (int i = 0; tw_report_fired(report, i); i++)
        printf("fired: %s %d\n", tw_report_fired(report, i)->name,
               tw_report_fired(report, i)->count);
    tw_report_free(report);
    tw_program_free(program);
    tw_graph_free(graph);
}

static tw_graph *squares(void) {
    tw_draft *draft = tw_draft_create();
    tw_term rows = tw_draft_symbol(draft, "rows", 2);
    tw_term shape = tw_draft_list(draft, TW_TERMS(rows, tw_draft_integer(draft, 2)));
    tw_term x = tw_draft_input(draft, "x", TW_F32, shape);
    tw_term out = tw_draft_call(draft, "mul", TW_TERMS(x, x));
    return tw_draft_finish(draft, TW_TERMS(out), &error);
}

static void check_rules(tw_engine *engine) {
    tw_check *check = tw_check_rules(engine, &(tw_check_settings){.trials = 4}, &error);
    require(check);
    const tw_finding *finding = tw_check_finding(check, 0);
    printf("checked: %s %d\n", finding->rule, finding->verdict == TW_PASSED);
    tw_check_free(check);
}

static void decode(tw_engine *engine, const tw_model *model) {
    tw_decoder *decoder = tw_decoder_create(engine, model, &error);
    require(decoder && tw_decoder_step(decoder, (int64_t[]){5, 6, 7}, 3, &error));
    tw_sampling likeliest = {.temperature = 1, .top_k = 1, .seed = 1};
    printf("tokens:");
    for (int step = 0; step < 4; step++) {
        int64_t token = tw_decoder_sample(decoder, 0, step % 2 ? &likeliest : NULL, &error);
        require(token != TW_NO_TOKEN && tw_decoder_step(decoder, &token, 1, &error));
        printf(" %" PRId64, token);
    }
    const tw_decoder_info info = tw_decoder_describe(decoder);
    printf("\ndecoder: %" PRId64 " %" PRId64 " %" PRId64 " %d\n", info.vocabulary, info.max_length,
           info.length, tw_decoder_is_stop(decoder, 2));
    tw_decoder_free(decoder);
}

static void estimate(const tw_graph *graph, const char *device_file) {
    tw_device *device = tw_device_load(device_file, &error);
    require(device);
    char *text = tw_device_print(device, &error);
    require(text);
    fputs(text, stdout);
    free(text);
    tw_estimator *estimator = tw_estimator_create(graph, NULL, 0, &error);
    require(estimator);
    const tw_step_case step = {.device = device, .batch = 2, .tokens = 1, .context = 16};
    tw_estimate *result = tw_estimator_step(estimator, &step, &error);
    require(result);
    printf("estimate: %" PRId64 " %.0f %d\n", result->batch, result->capacity_bytes,
           result->step_ms > 0);
    tw_estimate_free(result);
    tw_estimator_free(estimator);
    tw_device_free(device);
}

int main(int argc, char **argv) {
    if (argc != 3) return EXIT_FAILURE;
    tw_engine *engine = tw_engine_create((tw_option[]){{"threads", "1"}}, 1, &error);
    require(engine && tw_engine_add_rules(engine, RULES, strlen(RULES), "own.rules", &error));
    run(engine, tw_graph_parse(GRAPH, strlen(GRAPH), "own.tw", &error));
    run(engine, squares());
    check_rules(engine);

    tw_model *model = tw_model_load(argv[1], &error);
    require(model);
    decode(engine, model);
    estimate(tw_model_graph(model), argv[2]);
    tw_model_free(model);
    tw_engine_free(engine);

    const bool refused = !tw_engine_create((tw_option[]){{"threads", "0"}}, 1, &error);
    printf("refused: %d\n", refused && error.status == TW_ERROR_OPTION);
    return EXIT_SUCCESS;
}
