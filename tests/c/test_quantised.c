/* Quantised weights through the public API: packed once, shared, released, and calibrated. */
#include "helpers.h"

enum { NORM = 5, W_Q, W_DOWN = 10 }; /* inputs of DECODER; the matrices are W_Q to W_DOWN */

typedef struct fixture {
    tw_engine *engine;
    tw_program *program;
    call first, second;
} fixture;

static fixture prepare(const char *scheme) {
    fixture f = {.engine = ENGINE({"quantize", scheme}, {"compact_weights", "false"})};
    tw_graph *graph = graph_of(DECODER);
    f.program = program_of(f.engine, DECODER);
    REQUIRE(call_prepare(&f.first, graph, f.program, &(int64_t){8}));
    REQUIRE(call_prepare(&f.second, graph, f.program, &(int64_t){8}));
    for (int i = NORM; i <= W_DOWN; i++)
        f.first.tensors[i].identity = f.second.tensors[i].identity = (uint64_t)i;
    tw_graph_free(graph);
    return f;
}

static void release(fixture *f) {
    call_free(&f->first);
    call_free(&f->second);
    tw_program_free(f->program);
    tw_engine_free(f->engine);
}

static bool same_output(const fixture *f) {
    const tw_tensor *a = &f->first.tensors[f->first.input_count];
    const tw_tensor *b = &f->second.tensors[f->second.input_count];
    return memcmp(a->data, b->data, (size_t)tw_tensor_elements(a) * tw_dtype_size(a->dtype)) == 0;
}

static void drop_data(tw_tensor *tensor) {
    free(tensor->data);
    tensor->data = NULL;
}

static void released_weights_are_found_by_their_copies(void **state) {
    (void)state;
    static const char *const SCHEMES[] = {"none", "w8a8", "w4a16", "fp8", "mxfp4"};
    for (int s = 0; s < TW_COUNT_OF(SCHEMES); s++) {
        fixture f = prepare(SCHEMES[s]);
        tw_error error;
        assert_true(call_run(&f.first, f.program, NULL, &error));
        size_t packed = tw_engine_packed_bytes(f.engine);
        assert_int_equal(tw_program_input_use(f.program, NORM), TW_INPUT_READ);
        for (int i = W_Q; i <= W_DOWN; i++) {
            assert_int_equal(tw_program_input_use(f.program, i), TW_INPUT_PACKED);
            drop_data(&f.second.tensors[i]);
        }
        tw_program *other = program_of(f.engine, DECODER);
        assert_true(call_run(&f.second, other, NULL, &error));
        assert_true(same_output(&f));
        assert_int_equal(tw_engine_packed_bytes(f.engine), packed);

        tw_engine_release_weights(f.engine, W_DOWN);
        assert_false(call_run(&f.second, other, NULL, &error));
        assert_error(&error, TW_ERROR_INPUT, "a weight was released");
        drop_data(&f.second.tensors[NORM]);
        assert_false(call_run(&f.second, other, NULL, &error));
        assert_error(&error, TW_ERROR_INPUT, "input 'norm' has no data");
        tw_program_free(other);
        release(&f);
    }
}

static void a_weight_without_identity_is_quantised_at_each_run(void **state) {
    (void)state;
    fixture f = prepare("w4a8");
    tw_error error;
    for (int i = NORM; i <= W_DOWN; i++)
        f.first.tensors[i].identity = 0;
    assert_true(call_run(&f.first, f.program, NULL, &error));
    assert_int_equal(tw_engine_packed_bytes(f.engine), 0);
    assert_true(call_run(&f.second, f.program, NULL, &error));
    assert_true(same_output(&f));
    release(&f);
}

static void calibration_runs_in_floats_and_then_gives_scales(void **state) {
    (void)state;
    fixture f = prepare("w8a8_static"), floats = prepare("none");
    tw_error error;
    assert_false(call_run(&f.first, f.program, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "needs calibration inputs");

    assert_true(tw_engine_calibrate(f.engine, true, &error));
    assert_true(call_run(&f.first, f.program, NULL, &error));
    assert_true(call_run(&floats.first, floats.program, NULL, &error));
    assert_true(call_same_bits(&f.first, &floats.first));

    assert_true(tw_engine_calibrate(f.engine, false, &error));
    assert_true(call_run(&f.second, f.program, NULL, &error));
    assert_false(same_output(&f));
    assert_true(tw_engine_packed_bytes(f.engine) < tw_engine_packed_bytes(floats.engine) * 6 / 10);
    release(&f);
    release(&floats);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(released_weights_are_found_by_their_copies),
        cmocka_unit_test(a_weight_without_identity_is_quantised_at_each_run),
        cmocka_unit_test(calibration_runs_in_floats_and_then_gives_scales),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
