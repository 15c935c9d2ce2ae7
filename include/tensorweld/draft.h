/* Other names for builder.h, which documents them: tw_draft_NAME is tw_graph_builder_NAME. */
#ifndef TENSORWELD_DRAFT_H
#define TENSORWELD_DRAFT_H

#include "tensorweld/builder.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef tw_graph_builder tw_draft;

TW_API tw_draft *tw_draft_create(void);
TW_API tw_graph *tw_draft_finish(tw_draft *draft, const tw_term *outputs, int count,
                                 tw_error *error);
TW_API tw_term tw_draft_symbol(tw_draft *draft, const char *name, int64_t example);
TW_API tw_term tw_draft_input(tw_draft *draft, const char *name, tw_dtype dtype, tw_term shape);
TW_API tw_term tw_draft_param(tw_draft *draft, const char *name, tw_dtype dtype, tw_term shape);
TW_API tw_term tw_draft_integer(tw_draft *draft, int64_t value);
TW_API tw_term tw_draft_float(tw_draft *draft, double value);
TW_API tw_term tw_draft_bool(tw_draft *draft, bool value);
TW_API tw_term tw_draft_dtype(tw_draft *draft, tw_dtype value);
TW_API tw_term tw_draft_string(tw_draft *draft, const char *value);
TW_API tw_term tw_draft_list(tw_draft *draft, const tw_term *items, int count);
TW_API tw_term tw_draft_keyword(tw_draft *draft, const char *name, tw_term value);
TW_API tw_term tw_draft_call(tw_draft *draft, const char *op, const tw_term *arguments, int count);
TW_API tw_term tw_draft_result(tw_draft *draft, tw_term first, int index);

#ifdef __cplusplus
}
#endif

#endif
