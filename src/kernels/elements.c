/* Adjacent and repeated elements get loops of their own, which the compiler vectorises. */
#include "kernels/elements.h"

TW_INLINE void move_sized(int64_t size, char *restrict out, int64_t out_step,
                          const char *restrict in, int64_t in_step, int64_t count) {
    if (out_step == size && in_step == 0) {
        for (int64_t i = 0; i < count; i++)
            memcpy(out + i * size, in, (size_t)size);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(out + i * out_step, in + i * in_step, (size_t)size);
    }
}

void tw_move_elements(void *out, int64_t out_step, const void *in, int64_t in_step, int64_t size,
                      int64_t count) {
    if (out_step == size && in_step == size) {
        memcpy(out, in, (size_t)(count * size));
        return;
    }
    TW_WITH_ELEMENT_SIZE(size, move_sized, out, out_step, in, in_step, count)
}

#define LOAD_EACH(type, value)                                                                     \
    for (int64_t i = 0; i < count; i++) {                                                          \
        type element = *(const type *)((const char *)in + i * in_step);                            \
        out[i] = (int64_t)(value);                                                                 \
    }

void tw_load_integers(int64_t *out, const void *in, int64_t in_step, tw_dtype dtype,
                      int64_t count) {
    if (in_step == 0) {
        int64_t value = tw_load_integer(in, dtype);
        tw_move_elements(out, sizeof value, &value, 0, sizeof value, count);
        return;
    }
    switch (dtype) {
    case TW_BOOL: LOAD_EACH(uint8_t, element != 0) break;
    case TW_U8: LOAD_EACH(uint8_t, element) break;
    case TW_I8: LOAD_EACH(int8_t, element) break;
    case TW_I16: LOAD_EACH(int16_t, element) break;
    case TW_I32: LOAD_EACH(int32_t, element) break;
    default: tw_move_elements(out, sizeof *out, in, in_step, sizeof *out, count); break;
    }
}

#define STORE_EACH(type, value)                                                                    \
    for (int64_t i = 0; i < count; i++)                                                            \
        *(type *)((char *)out + i * out_step) = (type)(value);

void tw_store_integers(void *out, int64_t out_step, tw_dtype dtype, const int64_t *in,
                       int64_t count) {
    switch (dtype) {
    case TW_BOOL: STORE_EACH(uint8_t, in[i] != 0) break;
    case TW_U8:
    case TW_I8: STORE_EACH(uint8_t, in[i]) break;
    case TW_I16: STORE_EACH(uint16_t, in[i]) break;
    case TW_I32: STORE_EACH(uint32_t, in[i]) break;
    default: tw_move_elements(out, out_step, in, sizeof *in, sizeof *in, count); break;
    }
}
