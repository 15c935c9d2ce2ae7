/* The recurrent states that a dense KV cache may hold beside its buffers. */
#ifndef TW_GENERATE_KV_CACHE_H
#define TW_GENERATE_KV_CACHE_H

#include "tensorweld/generate.h"

/* `types` has the buffers' and then the states', whose first axis is the batch. */
tw_kv_cache *tw_kv_cache_with_states(const tw_tensor *types, int buffers, int states, int64_t batch,
                                     tw_error *error);
int tw_kv_cache_state_count(const tw_kv_cache *cache);
tw_tensor tw_kv_cache_state(const tw_kv_cache *cache, int index);

/* Returns the token at which the step must start. A state cannot go back, so that is the first, if
 * tokens were forgotten or the last step did not end. */
int64_t tw_kv_cache_begin_step(tw_kv_cache *cache);
void tw_kv_cache_end_step(tw_kv_cache *cache, int64_t length);

#endif
