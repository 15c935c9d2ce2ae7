/* tensorweld, a graph fusion compiler for LLM inference. This header includes all the others. */
#ifndef TENSORWELD_TENSORWELD_H
#define TENSORWELD_TENSORWELD_H

#include "tensorweld/builder.h"
#include "tensorweld/check.h"
#include "tensorweld/decoder.h"
#include "tensorweld/definitions.h"
#include "tensorweld/deploy.h"
#include "tensorweld/draft.h"
#include "tensorweld/encoder.h"
#include "tensorweld/estimate.h"
#include "tensorweld/generate.h"
#include "tensorweld/generator.h"
#include "tensorweld/profile.h"
#include "tensorweld/report.h"
#include "tensorweld/rounding.h"
#include "tensorweld/suggest.h"
#include "tensorweld/transport.h"

#ifdef __cplusplus
extern "C" {
#endif

TW_API const char *tw_version(void);

/* The names of the kernel sets that this build has and this processor can run, from the fastest
 * down. NULL past the last. */
TW_API const char *tw_available_kernel_set(int index);

/* The optional features that this build has, such as "pt2". NULL past the last. */
TW_API const char *tw_available_feature(int index);

#ifdef __cplusplus
}
#endif

#endif
