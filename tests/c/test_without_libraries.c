/* A build without Jansson and libzip: this test is linked with what stands in for the reader. */
#include "helpers.h"

static void an_archive_names_the_packages(void **state) {
    (void)state;
    tw_error error;
    assert_null(tw_model_load("model.pt2", &error));
    assert_error(&error, TW_ERROR_UNSUPPORTED, "libjansson-dev and libzip-dev");
    for (int i = 0; tw_available_feature(i); i++)
        assert_string_not_equal(tw_available_feature(i), "pt2");
}

static void text_needs_none(void **state) {
    (void)state;
    tw_error error;
    tw_model *model = tw_model_load(SOURCE_FOLDER "/examples/smollm2.tw", &error);
    assert_ok(&error);
    assert_null(tw_model_tensor(model, 0));
    assert_null(tw_model_extra_file(model, "tokenizer.json", &(size_t){0}, &error));
    assert_ok(&error);
    tw_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_archive_names_the_packages),
        cmocka_unit_test(text_needs_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
