/* The check that an opt-in kernel set must pass before an engine uses it. */
#ifndef TW_RUNTIME_KERNEL_CHECK_H
#define TW_RUNTIME_KERNEL_CHECK_H

#include "base/error.h"
#include "kernels/kernels.h"

/* Holds its products of bf16 and of int8 against the reference's. Other sets pass at once. */
bool tw_check_kernel_set(const tw_kernel_set *set, tw_error *error);

#endif
