/* Decodes tokens greedily from an exported model, and prints each as it comes.
 *
 *   tensorweld export HuggingFaceTB/SmolLM2-135M-Instruct -o model.pt2
 *   cc decode.c -o decode $(pkg-config --cflags --libs tensorweld)
 *   ./decode model.pt2 20 504 6376 314
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <tensorweld/tensorweld.h>

enum { LONGEST_PROMPT = 4096 };

static bool decode(tw_decoder *decoder, const int64_t *prompt, int length, int64_t wanted,
                   tw_error *error) {
    if (!tw_decoder_step(decoder, prompt, length, error)) return false;
    while (wanted-- > 0) {
        int64_t token = tw_decoder_sample(decoder, 0, NULL, error);
        if (token == TW_NO_TOKEN) return false;
        printf("%" PRId64 "\n", token);
        fflush(stdout);
        if (wanted == 0 || tw_decoder_is_stop(decoder, token)) break;
        if (!tw_decoder_step(decoder, &token, 1, error)) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    int64_t prompt[LONGEST_PROMPT];
    int length = argc - 3;
    if (length < 1 || length > LONGEST_PROMPT) {
        fputs("usage: decode MODEL.pt2 NEW_TOKENS PROMPT_TOKEN...\n", stderr);
        return 2;
    }
    for (int i = 0; i < length; i++)
        prompt[i] = strtoll(argv[3 + i], NULL, 10);

    tw_error error;
    tw_engine *engine = tw_engine_create(NULL, 0, &error);
    tw_model *model = engine ? tw_model_load(argv[1], &error) : NULL;
    tw_decoder *decoder = model ? tw_decoder_create(engine, model, &error) : NULL;
    bool done = decoder && decode(decoder, prompt, length, strtoll(argv[2], NULL, 10), &error);
    if (!done) fprintf(stderr, "decode: %s\n", error.message);

    tw_decoder_free(decoder);
    tw_model_free(model);
    tw_engine_free(engine);
    return done ? 0 : 1;
}
