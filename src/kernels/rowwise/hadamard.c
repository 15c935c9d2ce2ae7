/* The Hadamard transform by itself. Before a quantiser, it is a stage of that one. */
#include "kernels/isa/set_quantised.h"
#include "kernels/quantisers.h"
#include "kernels/walk.h"

enum { ROTATE_WORK = 4 }; /* for each element */

typedef struct rotation {
    const tw_kernel_set *set;
    tw_dtype dtype;
    int64_t width, block;
} rotation;

static void rotate_row(void *context, char *const *rows) {
    const rotation *job = context;
    job->set->quantisers->rotate((float *)rows[0], (tw_span){rows[1], job->dtype}, job->width,
                                 job->block);
}

void tw_hadamard(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 int64_t block) {
    rotation job = {machine->set, x->dtype, tw_row_width(x), block};
    tw_walk_rows(machine, &(tw_walk){{out, x}, 2, job.width * ROTATE_WORK, &job}, rotate_row);
}
