/* Seeded damage to real files, for the properties of targets.h. */
#include "helpers.h"

#include <glob.h>

#include "base/file.h"
#include "targets.h"

enum { LONGEST_INPUT = 1 << 16, LONGEST_SPAN = 40, MOST_EDITS = 3 };

typedef struct parser {
    bool (*try_input)(const char *data, size_t size);
    const char *seeds; /* a pattern of files */
    int tries;         /* for each */
} parser;

typedef struct input {
    char data[LONGEST_INPUT];
    int size;
} input;

static void splice(input *in, int at, int removed, const char *added, int count) {
    if (removed > in->size - at) removed = in->size - at;
    if (in->size - removed + count > LONGEST_INPUT) return;
    memmove(in->data + at + count, in->data + at + removed, (size_t)(in->size - at - removed));
    memcpy(in->data + at, added, (size_t)count);
    in->size += count - removed;
}

static bool is_in_word(const char *data, int size, int at) {
    return at < size &&
           (data[at] == '_' || (data[at] >= '0' && data[at] <= '9') || data[at] >= 'a');
}

/* Moves `at` on to the start of a word, and gives the word's length. */
static int next_word(const char *data, int size, int *at) {
    while (is_in_word(data, size, *at))
        ++*at;
    while (*at < size && !is_in_word(data, size, *at))
        ++*at;
    int length = 0;
    while (is_in_word(data, size, *at + length))
        length++;
    return length;
}

/* Edits of whole words and numbers get past the syntax, to what lies behind it. */
static void damage(input *in, const char *seed, int seed_size, uint64_t *state) {
    static const char *const NUMBERS[] = {
        "0", "1", "-1", "9", "2147483648", "9223372036854775807", "1e999"};
    int at = random_below(state, in->size + 1), from = random_below(state, seed_size);
    int span = random_below(state, LONGEST_SPAN);
    const char *number = NUMBERS[random_below(state, TW_COUNT_OF(NUMBERS))];
    switch (random_below(state, 8)) {
    case 0: splice(in, at, span, "", 0); break;
    case 1: splice(in, at, 0, seed + from, span < seed_size - from ? span : 0); break;
    case 2: splice(in, at, 1, &(char){(char)random_below(state, 256)}, 1); break;
    case 3: in->size = at; break;
    case 4:
    case 5:
        while (at < in->size && (in->data[at] < '0' || in->data[at] > '9'))
            at++;
        splice(in, at, 1, number, (int)strlen(number));
        break;
    default: {
        int removed = next_word(in->data, in->size, &at), added = next_word(seed, seed_size, &from);
        splice(in, at, removed, seed + from, added);
    }
    }
}

/* From an allocation of exactly that size, so that a sanitizer sees a read beyond it. */
static bool is_accepted(const parser *p, const input *in) {
    char *exact = malloc(in->size ? (size_t)in->size : 1);
    REQUIRE(exact);
    bool accepted = p->try_input(memcpy(exact, in->data, (size_t)in->size), (size_t)in->size);
    free(exact);
    return accepted;
}

static void damage_is_refused_or_sound(void **state) {
    const parser *p = *state;
    glob_t files;
    uint64_t random = 1;
    int verdicts[2] = {0};
    input in;
    REQUIRE(glob(p->seeds, 0, NULL, &files) == 0);
    for (size_t f = 0; f < files.gl_pathc; f++) {
        size_t size;
        char *seed = tw_read_file(files.gl_pathv[f], &size, &(tw_error){0});
        REQUIRE(seed);
        const char *ending = memmem(seed, size, "# expect:", 9); /* of an IR file's first case */
        if (ending) size = (size_t)(ending - seed);
        REQUIRE(size <= LONGEST_INPUT);
        for (int i = 0; i <= p->tries; i++) {
            memcpy(in.data, seed, size);
            in.size = (int)size;
            for (int edits = i ? 1 + random_below(&random, MOST_EDITS) : 0; edits > 0; edits--)
                damage(&in, seed, (int)size, &random);
            bool accepted = is_accepted(p, &in);
            if (i == 0 && !accepted) STOP("%s is refused as it is", files.gl_pathv[f]);
            if (i > 0) verdicts[accepted]++;
        }
        free(seed);
    }
    globfree(&files);
    assert_true(verdicts[false] > verdicts[true] / 50 && verdicts[true] > verdicts[false] / 50);
}

int main(void) {
    parser ir = {try_ir, SOURCE_FOLDER "/tests/ir/import/*.tw", 200};
    parser rules = {try_rules, SOURCE_FOLDER "/rules/*.rules", 100};
    parser families = {try_rules, SOURCE_FOLDER "/tests/fuzz/seeds/*.rules", 3000};
    parser device = {try_device, SOURCE_FOLDER "/devices/*.device", 500};
    parser pt2 = {try_pt2, SOURCE_FOLDER "/tests/fuzz/seeds/*.jsonl", 500};
    parser safetensors = {try_safetensors, SOURCE_FOLDER "/tests/fuzz/seeds/*.safetensors", 5000};
    const struct CMUnitTest tests[] = {
        {"ir", damage_is_refused_or_sound, NULL, NULL, &ir},
        {"rules", damage_is_refused_or_sound, NULL, NULL, &rules},
        {"families", damage_is_refused_or_sound, NULL, NULL, &families},
        {"device", damage_is_refused_or_sound, NULL, NULL, &device},
        {"pt2", damage_is_refused_or_sound, NULL, NULL, &pt2},
        {"safetensors", damage_is_refused_or_sound, NULL, NULL, &safetensors},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
