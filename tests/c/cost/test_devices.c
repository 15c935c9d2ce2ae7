/* Device files, and finding devices by name. */
#include "estimates.h"

#include <sys/stat.h>
#include <unistd.h>

static char *printed(const char *text) {
    tw_device *device = device_of(text);
    char *result = tw_device_print(device, &(tw_error){0});
    tw_device_free(device);
    return result;
}

static void a_file_reads_the_same_however_it_was_saved(void **state) {
    (void)state;
    static const char *const SPELLINGS[] = {
        "\xef\xbb\xbftensorweld device 1\r\nmemory_gb = 80\r\nmemory_gb_s = 2000 # HBM\r\n"
        "bf16_top_s = 300\r\nlink {\r\n devices = 8\r\n gb_s = 300\r\n}\r\n",
        "memory_gb\t=\t8e1\tmemory_gb_s=2000.0\n\n\nbf16_top_s =300 link{gb_s=300 devices=8}"};
    char *expected = printed("tensorweld device 1\nmemory_gb = 80\nmemory_gb_s = 2000\n"
                             "bf16_top_s = 300\nlink { devices = 8  gb_s = 300 }\n");
    assert_non_null(strstr(expected, "name = \"mine\"\nmemory_gb = 80\nmemory_gb_s = 2000\n"));
    for (int i = 0; i <= TW_COUNT_OF(SPELLINGS); i++) {
        char *actual = printed(i < TW_COUNT_OF(SPELLINGS) ? SPELLINGS[i] : expected);
        assert_string_equal(actual, expected);
        free(actual);
    }
    free(expected);
}

static void like_starts_from_a_built_in_device(void **state) {
    (void)state;
    char *text = printed("like = \"h200\"  fp8_top_s = 0  link { gb_s = 7 }");
    assert_non_null(strstr(text, "name = \"mine\"\nmemory_gb = 150.755\n"));
    assert_non_null(strstr(text, "bf16_top_s = 989\n"));
    assert_null(strstr(text, "fp8"));
    assert_null(strstr(text, "gb_s = 450"));
    free(text);
}

static void mistakes_are_located(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"tensorweld device 2", "1:19: this is version 2 of the device format"},
        {"tensorweld ir 1", "1:12: expected 'device'"},
        {"", "1:1: the device needs memory_gb"},
        {"memory_gb = 1 memory_gb_s = 1 int8_top_s = 1", "1:45: the device needs bf16_top_s"},
        {"\n memroy_gb = 1", "2:2: unknown key 'memroy_gb'; did you mean 'memory_gb'?"},
        {"memory_gb = 1 memory_gb = 2", "1:15: memory_gb is given twice"},
        {"memory_gb = 80 GB", "1:16: expected KEY = VALUE, or a link, found 'GB'"},
        {"memory_gb = 1,5", "1:14: expected KEY = VALUE"},
        {"memory_gb = -1", "1:13: memory_gb takes a number from 1e-9"},
        {"memory_gb = nan", "1:13: memory_gb takes"},
        {"memory_gb = true", "1:13: memory_gb takes"},
        {"matrix_efficiency = 70", "1:21: matrix_efficiency takes a number above 0, and at most 1"},
        {"overlap = 1", "1:11: overlap takes a number from 0, and below 1"},
        {"name = mine", "1:8: expected a name in quotes"},
        {"like = \"h300\"", "1:1: like takes a built-in device: a100-80gb, "},
        {"memory_gb = 1 like = \"h200\"", "1:15: like must come before the figures"},
        {"link { gb_s = 1", "1:16: expected KEY = VALUE, or '}', but the text ends"},
        {"link { devices = 2 }", "1:1: this link needs gb_s"},
        {"link { devices = 2.5 }", "1:18: devices takes a whole number above 1"},
        {"link { kind = ring }", "1:15: expected switch, mesh or shared"},
        {"link { kind = mesh gb_s = 1 }", "1:1: a mesh needs devices"},
        {"link { gb_s = 1 }\nlink { gb_s = 1 }", "2:1: the link before this one needs devices"},
        {"link { gb_s = 1 devices = 8 }\nlink { gb_s = 1 devices = 4 }", "2:1: links go from"},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        tw_error error;
        assert_null(tw_device_parse(CASES[i][0], strlen(CASES[i][0]), "f", &error));
        assert_error(&error, TW_ERROR_INPUT, CASES[i][1]);
    }
}

static void devices_are_found_by_name(void **state) {
    (void)state;
    static const char *const PARTS[] = {"/tensorweld", "/tensorweld/devices",
                                        "/tensorweld/devices/lab.device"};
    const temporary home = temporary_folder(), file = temporary_file("like = \"h200\"");
    char paths[3][1100];
    for (int i = 0; i < 3; i++) {
        snprintf(paths[i], sizeof paths[i], "%s%s", home.path, PARTS[i]);
        REQUIRE((i < 2 ? mkdir(paths[i], 0700) : symlink(file.path, paths[i])) == 0);
    }
    setenv("XDG_CONFIG_HOME", home.path, 1);
    tw_error error;
    const char *const known[] = {"a100-80gb",     "h100-80gb",   "h200", "atlas-a2-376t",
                                 "atlas-a3-752t", "generic-cpu", "lab",  file.path};
    for (int i = 0; i < TW_COUNT_OF(known); i++) {
        tw_device_free(tw_device_load(known[i], &error));
        assert_ok(&error);
        assert_null(tw_device_load("b999", &error));
        assert_error(&error, TW_ERROR_OPTION, known[i] == file.path ? "'b999'" : known[i]);
    }
    assert_null(tw_device_load("host", &error));
    assert_error(&error, TW_ERROR_OPTION, "run 'tensorweld calibrate'");
    assert_null(tw_device_load("absent.device", &error));
    assert_error(&error, TW_ERROR_INPUT, "absent.device: No such file");
    for (int i = 2; i >= 0; i--)
        remove(paths[i]);
    remove(home.path);
    remove(file.path);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_reads_the_same_however_it_was_saved),
        cmocka_unit_test(like_starts_from_a_built_in_device),
        cmocka_unit_test(mistakes_are_located),
        cmocka_unit_test(devices_are_found_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
