// llama.cpp's logits in fp32, for token ids as int32: `logits MODEL < IDS > LOGITS`.
#include <cstdio>
#include <llama.h>

int main(int, char **words) {
    static llama_token ids[512];
    const int count = fread(ids, sizeof *ids, 512, stdin);
    ggml_backend_load_all();
    llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = count;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, settings);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) {
        if (llama_decode(context, llama_batch_get_one(ids + i, 1))) return 1;
        fwrite(llama_get_logits(context), sizeof(float), vocabulary, stdout);
    }
}
