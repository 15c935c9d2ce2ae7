/* The part of bench's output that --profile adds. */
#include <math.h>
#include <stdio.h>

#include "cli/cli.h"

void print_limits(const tw_limits *limits, bool json) {
    printf(json ? "{\"read_gb_s\": %.4g, \"f32_gflop_s\": %.4g, \"bf16_gflop_s\": %.4g, "
                  "\"int8_gop_s\": %.4g}"
                : "\nthis machine's limits: reads %.1f GB/s; products %.0f GFLOP/s in f32, %.0f in "
                  "bf16, %.0f in int8\n",
           limits->bytes * 1e-9, limits->f32_ops * 1e-9, limits->bf16_ops * 1e-9,
           limits->int8_ops * 1e-9);
}

static double per_ms(double amount, const tw_operator_time *row) {
    return amount / fmax(row->ms, 1e-6);
}

static const char *bound_of(const tw_operator_time *row) {
    return row->is_memory_bound ? "memory" : "compute";
}

static void print_rows_as_json(const tw_profile *profile) {
    const tw_operator_time *row;
    putchar('[');
    for (int i = 0; (row = tw_profile_operator(profile, i)); i++)
        printf("%s{\"operator\": \"%s\", \"count\": %d, \"ms\": %.6g, \"ops\": %.15g, "
               "\"bytes\": %.15g, \"bound\": \"%s\", \"share_of_limit\": %.4g}",
               i ? ", " : "", row->name, row->count, row->ms, row->ops, row->bytes, bound_of(row),
               per_ms(row->least_ms, row));
    putchar(']');
}

static void print_row(const tw_operator_time *row, double total_ms) {
    printf("%-38s %5d %9.3f %5.1f%% %7.1f %8.1f %5.0f%%", row->name, row->count, row->ms,
           100 * row->ms / fmax(total_ms, 1e-6), per_ms(row->bytes, row) * 1e-6,
           per_ms(row->ops, row) * 1e-6, 100 * per_ms(row->least_ms, row));
}

void print_profile(const tw_profile *profile, bool json) {
    if (json) {
        print_rows_as_json(profile);
        return;
    }
    const tw_operator_time *row;
    tw_operator_time total = {.name = "all"};
    for (int i = 0; (row = tw_profile_operator(profile, i)); i++) {
        total.count += row->count;
        total.ms += row->ms;
        total.ops += row->ops;
        total.bytes += row->bytes;
        total.least_ms += row->least_ms;
    }
    printf("%-38s %5s %9s %6s %7s %8s  %s\n", "operator", "nodes", "ms", "share", "GB/s", "GFLOP/s",
           "of the limit");
    for (int i = 0; (row = tw_profile_operator(profile, i)); i++) {
        print_row(row, total.ms);
        printf(" of %s\n", bound_of(row));
    }
    print_row(&total, total.ms);
    putchar('\n');
}
