/* Sorting, and top-k.
 *
 * Equal scores are common in bf16, and which of them wins decides a token's experts. PyTorch leaves
 * that to the C++ library. So this takes the same steps as its CPU kernel does with GCC's: a heap
 * for few of many, and otherwise introselect and introsort around medians of three. No step may be
 * exchanged for an equivalent one, since each decides where equal elements end up. */
#include <math.h>

#include "kernels/walk.h"

enum {
    HEAP_BELOW_ONE_IN = 64,
    SELECT_BY_INSERTION = 3, /* up to so many entries */
    SORT_BY_INSERTION = 16,
    ORDER_WORK = 32,
};

/* In a stable order `tie` is the index, and otherwise 0. */
typedef struct entry {
    int64_t key, tie, index;
} entry;

static bool precedes(entry a, entry b) {
    return a.key < b.key || (a.key == b.key && a.tie < b.tie);
}

static void swap(entry *a, entry *b) {
    const entry kept = *a;
    *a = *b;
    *b = kept;
}

static void sort_by_insertion(entry *entries, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        for (int64_t at = i; at > 0 && precedes(entries[at], entries[at - 1]); at--)
            swap(&entries[at], &entries[at - 1]);
}

/* Heaps, with the last in order on top */

/* The hole at `top` sinks to a leaf, and `added` rises from there. */
static void refill(entry *heap, int64_t count, int64_t top, entry added) {
    int64_t hole = top;
    for (int64_t child = 2 * hole + 1; child < count; hole = child, child = 2 * hole + 1) {
        child += child + 1 < count && !precedes(heap[child + 1], heap[child]);
        heap[hole] = heap[child];
    }
    for (; hole > top && precedes(heap[(hole - 1) / 2], added); hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = added;
}

static void exchange_top(entry *heap, int64_t count, entry *other) {
    const entry added = *other;
    *other = heap[0];
    refill(heap, count, 0, added);
}

/* Leaves the first `wanted` in order at the front, as a heap. */
static void select_by_heap(entry *entries, int64_t count, int64_t wanted) {
    for (int64_t parent = wanted / 2 - 1; parent >= 0; parent--)
        refill(entries, wanted, parent, entries[parent]);
    for (int64_t i = wanted; i < count; i++)
        if (precedes(entries[i], entries[0])) exchange_top(entries, wanted, &entries[i]);
}

static void sort_by_heap(entry *entries, int64_t count, int64_t wanted) {
    select_by_heap(entries, count, wanted);
    for (int64_t last = wanted - 1; last > 0; last--)
        exchange_top(entries, last, &entries[last]);
}

/* Partitions. After too many of them, a heap bounds the time. */

static int most_partitions(int64_t count) {
    return 2 * (63 - __builtin_clzll((uint64_t)count | 1));
}

static entry *median(entry *a, entry *b, entry *c) {
    if (precedes(*a, *b)) return precedes(*b, *c) ? b : precedes(*a, *c) ? c : a;
    return precedes(*a, *c) ? a : precedes(*b, *c) ? c : b;
}

/* Returns where the second part starts. */
static int64_t partition(entry *entries, int64_t count) {
    swap(entries, median(&entries[1], &entries[count / 2], &entries[count - 1]));
    for (int64_t low = 1, high = count - 1;; low++, high--) {
        while (precedes(entries[low], entries[0]))
            low++;
        while (precedes(entries[0], entries[high]))
            high--;
        if (low >= high) return low;
        swap(&entries[low], &entries[high]);
    }
}

static void sort(entry *entries, int64_t count, int partitions) {
    if (count <= SORT_BY_INSERTION) {
        sort_by_insertion(entries, count);
    } else if (partitions == 0) {
        sort_by_heap(entries, count, count);
    } else {
        const int64_t cut = partition(entries, count);
        sort(entries, cut, partitions - 1);
        sort(entries + cut, count - cut, partitions - 1);
    }
}

/* Puts the entry that belongs at `place` there, after all that precede it. */
static void select_place(entry *entries, int64_t count, int64_t place, int partitions) {
    if (count <= SELECT_BY_INSERTION) {
        sort_by_insertion(entries, count);
    } else if (partitions == 0) {
        select_by_heap(entries, count, place + 1);
        swap(entries, &entries[place]);
    } else {
        const int64_t cut = partition(entries, count);
        if (cut <= place)
            select_place(entries + cut, count - cut, place - cut, partitions - 1);
        else
            select_place(entries, cut, place, partitions - 1);
    }
}

/* Rows */

static int64_t key_of(const char *element, tw_dtype dtype) {
    if (!tw_dtype_is_float(dtype)) return tw_load_integer(element, dtype);
    const float value = (float)tw_load_double(element, dtype);
    const int64_t magnitude = tw_float_bits(value) & INT32_MAX;
    return isnan(value) ? INT64_MAX : value < 0 ? -magnitude : magnitude;
}

static void order_row(const tw_order_args *args, int64_t position, entry *entries) {
    const tw_tensor *x = args->x;
    const int64_t size = (int64_t)tw_dtype_size(x->dtype), width = tw_row_width(x);
    const int64_t count = tw_row_width(args->values);
    const char *row = tw_position_address(x, x->rank - 1, position);
    for (int64_t i = 0; i < width; i++) {
        const int64_t key = key_of(row + i * size, x->dtype);
        entries[i] = (entry){args->descending ? ~key : key, args->stable ? i : 0, i};
    }
    if (count <= width / HEAP_BELOW_ONE_IN) {
        sort_by_heap(entries, width, count);
    } else {
        select_place(entries, width, count - 1, most_partitions(width));
        if (args->sorted || args->stable) sort(entries, count - 1, most_partitions(count - 1));
    }
    for (int64_t i = 0, at = position * count; i < count; i++, at++) {
        ((int64_t *)args->indices->data)[at] = entries[i].index;
        memcpy((char *)args->values->data + at * size, row + entries[i].index * size, (size_t)size);
    }
}

typedef struct order_job {
    const tw_order_args *args;
    char *scratch;
    int64_t rows, tasks;
} order_job;

static int64_t thread_bytes(const tw_order_args *args) {
    if (tw_tensor_elements(args->values) == 0) return 0;
    return tw_round_up(tw_row_width(args->x) * (int64_t)sizeof(entry), TW_CACHE_LINE);
}

static order_job make_job(const tw_machine *machine, const tw_order_args *args) {
    const int64_t rows = tw_row_count(args->x);
    const int64_t tasks = tw_task_count(machine, tw_tensor_elements(args->x) * ORDER_WORK);
    return (order_job){args, machine->scratch, rows, tw_min(tasks, rows)};
}

size_t tw_order_scratch(const tw_machine *machine, const tw_order_args *args) {
    const int threads = make_job(machine, args).tasks > 1 ? machine->threads : 1;
    return (size_t)(threads * thread_bytes(args));
}

static void order_task(void *argument, int64_t task, int thread) {
    const order_job *job = argument;
    const tw_interval rows = tw_share(job->rows, job->tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++)
        order_row(job->args, row, (entry *)(job->scratch + thread * thread_bytes(job->args)));
}

void tw_order(const tw_machine *machine, const tw_order_args *args) {
    if (tw_tensor_elements(args->values) == 0) return;
    order_job job = make_job(machine, args);
    tw_run_tasks(machine, job.tasks, order_task, &job);
}
