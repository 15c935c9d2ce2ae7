/* An opt-in kernel set is never chosen by itself, and is used only if it passes its check. */
#include "harness.h"

#include "kernels/isa/set_quantised.h"
#include "runtime/kernel_check.h"

static const tw_micro_kernel *sound_bf16;

static void forget_the_last_line(const tw_tile *tile) {
    tw_tile shorter = *tile;
    shorter.lines -= tile->lines % 16 != 0;
    sound_bf16->multiply(&shorter);
}

static void give_zeros(const tw_dot_tile *tile) {
    memset(tile->sums, 0, (size_t)tile->rows * TW_SUMS_WIDTH * sizeof(float));
}

static void assert_refused(const tw_kernel_set *set, const char *words) {
    tw_error error = {0};
    assert_false(tw_check_kernel_set(set, &error));
    assert_non_null(strstr(error.message, words));
}

static void a_set_passes_unless_one_of_its_products_is_wrong(void **state) {
    tw_kernel_set set = *((fixture *)*state)->set;
    set.is_opt_in = true;
    assert_true(tw_check_kernel_set(&set, &(tw_error){0}));

    tw_micro_kernel faulty = *(sound_bf16 = set.bf16);
    faulty.multiply = forget_the_last_line;
    set.bf16 = &faulty;
    assert_refused(&set, "16 rows of bf16");
    if (!set.dots) return;
    set.bf16 = sound_bf16;
    set.matrix_unit = &(tw_matrix_unit){{32, 4}, give_zeros, 8, 32};
    assert_refused(&set, "9 rows of i8");
}

static void no_listed_set_is_opt_in(void **state) {
    (void)state;
    for (int i = 0; tw_kernel_set_at(i); i++)
        assert_false(tw_kernel_set_at(i)->is_opt_in);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_set_passes_unless_one_of_its_products_is_wrong),
        cmocka_unit_test(no_listed_set_is_opt_in),
    };
    return run_on_every_variant(tests, COUNT(tests));
}
