/* What operators compute, and kernels that are written from that. docs/definitions.md has the
 * language. Text that these functions return is for the caller to free(); NULL is a failure. */
#ifndef TENSORWELD_DEFINITIONS_H
#define TENSORWELD_DEFINITIONS_H

#include "tensorweld/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As JSON: the definitions in the engine's rule files or, without an engine, the built-in ones. */
TW_API char *tw_definitions_json(const tw_engine *engine, tw_error *error);

/* The operator that the engine's rule files define last, or NULL if they define none. The engine
 * owns the name. */
TW_API const char *tw_last_defined(const tw_engine *engine);

/* A Python file with a Triton kernel and its torch.library operator. `call` is the name of an
 * operator that works row by row, or a call of it as a pattern has it: the names in that are the
 * new operator's parameters. `name`, such as "mylib.norm", may be NULL for the default, or "" for a
 * function alone. Without an engine, only the built-in operators are known. */
TW_API char *tw_emit_triton(const tw_engine *engine, const char *call, const char *name,
                            tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
