/* Gather and scatter.
 *
 * Both move elements between a `plain` tensor, which is walked in order, and an `indexed` one.
 * The indexed tensor and the indices are viewed in the plain one's shape, with a stride of 0 along
 * the axes that they lack, so that one walk serves all. Indices are checked first. */
#include "kernels/elements.h"
#include "kernels/walk.h"

/* Checking indices */

typedef struct index_check {
    tw_dtype dtype;
    int64_t lowest, size;
    bool failed;
    tw_bad_index *bad;
    int64_t previous;
    bool ascending; /* strictly, from 0 up, so that no two indices name one place */
} index_check;

static void check_run(void *context, const tw_strided_run *run) {
    index_check *check = context;
    int64_t values[TW_CHUNK];
    for (int64_t done = 0; done < run->length && !check->failed; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        tw_load_integers(values, run->data[0] + done * run->steps[0], run->steps[0], check->dtype,
                         count);
        for (int64_t i = 0; i < count; i++) {
            if (values[i] < check->lowest || values[i] >= check->size) {
                *check->bad = (tw_bad_index){values[i], check->size};
                check->failed = true;
                return;
            }
            if (values[i] <= check->previous) check->ascending = false;
            check->previous = values[i];
        }
    }
}

static index_check check_index(const tw_machine *machine, const tw_tensor *index, int64_t size,
                               bool wrap, tw_bad_index *bad) {
    index_check check = {.dtype = index->dtype,
                         .lowest = wrap ? -size : 0,
                         .size = size,
                         .bad = bad,
                         .previous = -1,
                         .ascending = true};
    tw_tensor unrepeated = *index;
    for (int axis = 0; axis < index->rank; axis++) {
        if (index->strides[axis] == 0 && index->shape[axis] > 1) {
            unrepeated.shape[axis] = 1;
            check.ascending = false;
        }
    }
    tw_machine in_order = tw_one_thread(machine);
    tw_walk walk = {.tensors = {&unrepeated}, .count = 1, .work = 1, .context = &check};
    tw_walk_elements(&in_order, &walk, check_run);
    return check;
}

/* Moving elements */

enum { PLAIN, INDEXED, FIRST_INDEX };

typedef struct index_job {
    const tw_tensor *indexed, *indices;
    int axis, count;
    bool scatters;
    int64_t element_size;
} index_job;

/* The offsets, in bytes, that the indices select for `count` positions of a run. */
static void find_offsets(const index_job *job, const tw_strided_run *run, int64_t first,
                         int64_t count, int64_t *offsets) {
    int64_t values[TW_CHUNK];
    for (int64_t i = 0; i < count; i++)
        offsets[i] = (first + i) * run->steps[INDEXED];
    for (int which = 0; which < job->count; which++) {
        int64_t size = job->indexed->shape[job->axis + which];
        int64_t step = job->indexed->strides[job->axis + which] * job->element_size;
        int64_t index_step = run->steps[FIRST_INDEX + which];
        tw_load_integers(values, run->data[FIRST_INDEX + which] + first * index_step, index_step,
                         job->indices[which].dtype, count);
        for (int64_t i = 0; i < count; i++)
            offsets[i] += (values[i] < 0 ? values[i] + size : values[i]) * step;
    }
}

TW_INLINE void move_at_offsets(int64_t size, bool scatters, char *plain, int64_t plain_step,
                               char *indexed, const int64_t *offsets, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (scatters)
            memcpy(indexed + offsets[i], plain + i * plain_step, (size_t)size);
        else
            memcpy(plain + i * plain_step, indexed + offsets[i], (size_t)size);
    }
}

static bool indices_are_constant(const index_job *job, const tw_strided_run *run) {
    for (int which = 0; which < job->count; which++) {
        if (run->steps[FIRST_INDEX + which] != 0) return false;
    }
    return true;
}

static void move_run(void *context, const tw_strided_run *run) {
    const index_job *job = context;
    char *plain = run->data[PLAIN], *indexed = run->data[INDEXED];
    int64_t plain_step = run->steps[PLAIN], indexed_step = run->steps[INDEXED];
    int64_t size = job->element_size, offsets[TW_CHUNK];

    if (indices_are_constant(job, run)) {
        find_offsets(job, run, 0, 1, offsets);
        indexed += offsets[0];
        if (job->scatters)
            tw_move_elements(indexed, indexed_step, plain, plain_step, size, run->length);
        else
            tw_move_elements(plain, plain_step, indexed, indexed_step, size, run->length);
        return;
    }
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        find_offsets(job, run, done, count, offsets);
        TW_WITH_ELEMENT_SIZE(size, move_at_offsets, job->scatters, plain + done * plain_step,
                             plain_step, indexed, offsets, count)
    }
}

static void move_indexed(const tw_machine *machine, const tw_tensor *plain, index_job *job) {
    int trailing = job->indexed->rank - job->axis - job->count;
    int index_rank = plain->rank - job->axis - trailing;
    job->element_size = (int64_t)tw_dtype_size(plain->dtype);

    tw_tensor indexed = {.data = job->indexed->data, .dtype = plain->dtype};
    for (int axis = 0; axis < job->axis; axis++)
        indexed.strides[axis] = job->indexed->strides[axis];
    for (int back = 1; back <= trailing; back++)
        indexed.strides[plain->rank - back] = job->indexed->strides[job->indexed->rank - back];

    tw_walk walk = {.tensors = {plain, &indexed},
                    .count = FIRST_INDEX + job->count,
                    .work = trailing > 0 ? 1 : 12,
                    .context = job};
    tw_tensor indices[TW_MAX_RANK];
    for (int which = 0; which < job->count; which++) {
        const tw_tensor *index = &job->indices[which];
        indices[which] = (tw_tensor){.data = index->data, .dtype = index->dtype};
        for (int axis = 0; axis < index_rank && axis < index->rank; axis++)
            indices[which].strides[job->axis + axis] = index->strides[axis];
        walk.tensors[FIRST_INDEX + which] = &indices[which];
    }
    tw_walk_elements(machine, &walk, move_run);
}

bool tw_gather(const tw_machine *machine, const tw_tensor *out, const tw_tensor *in, int axis,
               const tw_tensor *indices, int count, bool wrap, tw_bad_index *bad) {
    for (int which = 0; which < count; which++) {
        if (check_index(machine, &indices[which], in->shape[axis + which], wrap, bad).failed)
            return false;
    }
    index_job job = {.indexed = in, .indices = indices, .axis = axis, .count = count};
    move_indexed(machine, out, &job);
    return true;
}

/* Rows of a KV cache: `source` is [.., heads, tokens, width], and has an index for each token. */

enum { ROWS_AHEAD = 8, MOST_RUNS = 64 };

typedef struct row_scatter {
    const tw_tensor *target, *source;
    const int64_t *slots;
} row_scatter;

static bool scatters_rows(const tw_tensor *target, int axis, const tw_tensor *index,
                          const tw_tensor *source) {
    return target->rank == 4 && axis == 2 && index->rank == 1 && index->dtype == TW_I64 &&
           index->strides[0] == 1 && target->strides[3] == 1 && source->strides[3] == 1;
}

/* Whether the slots are a few runs that lie apart, as pages are, and none counts from the end. */
static bool are_distinct(const int64_t *slots, int64_t count) {
    tw_interval runs[MOST_RUNS];
    for (int64_t i = 0, found = 0; i < count; found++) {
        if (found == MOST_RUNS || slots[i] < 0) return false;
        tw_interval run = {slots[i], slots[i]};
        for (; i < count && slots[i] == run.end; i++)
            run.end++;
        for (int64_t j = 0; j < found; j++)
            if (run.begin < runs[j].end && runs[j].begin < run.end) return false;
        runs[found] = run;
    }
    return true;
}

/* Token by token, so that a thread takes the rows that it has computed. No near cache holds their
 * places. */
static void scatter_rows(void *context, tw_interval tokens) {
    const row_scatter *job = context;
    const int64_t *to = job->target->strides, *from = job->source->strides;
    const int64_t *shape = job->source->shape, size = (int64_t)tw_dtype_size(job->source->dtype);
    for (int64_t batch = 0; batch < shape[0]; batch++) {
        for (int64_t token = tokens.begin; token < tokens.end; token++) {
            const int64_t later = job->slots[tw_min(token + ROWS_AHEAD, tokens.end - 1)];
            for (int64_t head = 0; head < shape[1]; head++) {
                char *rows = (char *)job->target->data + (batch * to[0] + head * to[1]) * size;
                for (int64_t offset = 0; offset < shape[3] * size; offset += TW_CACHE_LINE)
                    __builtin_prefetch(rows + later * to[2] * size + offset, 1);
                memcpy(rows + job->slots[token] * to[2] * size,
                       (const char *)job->source->data +
                           (batch * from[0] + head * from[1] + token * from[2]) * size,
                       (size_t)(shape[3] * size));
            }
        }
    }
}

bool tw_scatter(const tw_machine *machine, const tw_tensor *target, int axis,
                const tw_tensor *index, const tw_tensor *source, bool wrap, tw_bad_index *bad) {
    index_check check = check_index(machine, index, target->shape[axis], wrap, bad);
    if (check.failed) return false;
    if (scatters_rows(target, axis, index, source) && are_distinct(index->data, index->shape[0])) {
        tw_parallel_for(machine, index->shape[0], tw_tensor_elements(source), scatter_rows,
                        &(row_scatter){target, source, index->data});
        return true;
    }
    index_job job = {
        .indexed = target, .indices = index, .axis = axis, .count = 1, .scatters = true};
    /* Only a walk in order lets the last of equal indices win. */
    tw_machine in_order = tw_one_thread(machine);
    move_indexed(check.ascending ? machine : &in_order, source, &job);
    return true;
}
