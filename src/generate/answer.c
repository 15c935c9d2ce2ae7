#include "generate/answer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generate/sampling.h"
#include "generate/source.h"

/* Starting */

static bool is_padding(const tw_request *request, int64_t place) {
    return request->is_token && !request->is_token[place];
}

static bool check_request(const tw_answering *shared, const tw_request *r, tw_error *error) {
    if (r->prompt_length < 1) return tw_fail(error, TW_ERROR_INPUT, "the prompt is empty");
    if (!r->source != !shared->source)
        return tw_fail(error, TW_ERROR_INPUT, "%s",
                       r->source ? "the model has no encoder to take a source"
                                 : "the model is an encoder-decoder, and needs a source");
    if (r->max_new_tokens < (r->scores_prompt ? 0 : 1))
        return tw_fail(error, TW_ERROR_INPUT,
                       "max_new_tokens must be above 0, or 0 with scores_prompt, and is %" PRId64,
                       r->max_new_tokens);
    if (r->stop_token_count < 0)
        return tw_fail(error, TW_ERROR_INPUT, "stop_token_count is %d", r->stop_token_count);
    if (r->top_logprobs > 0 && !r->wants_logprobs && !r->scores_prompt)
        return tw_fail(error, TW_ERROR_INPUT, "top_logprobs needs wants_logprobs or scores_prompt");
    if (r->top_logprobs < 0 || r->top_logprobs > TW_MAX_TOP_LOGPROBS)
        return tw_fail(error, TW_ERROR_INPUT, "top_logprobs is from 0 to %d, not %d",
                       TW_MAX_TOP_LOGPROBS, r->top_logprobs);
    if (r->salt && strlen(r->salt) > TW_MAX_SALT_BYTES)
        return tw_fail(error, TW_ERROR_INPUT, "a salt has at most %d bytes", TW_MAX_SALT_BYTES);
    if (r->sampler && r->sampler->vocabulary != shared->vocabulary)
        return tw_fail(error, TW_ERROR_INPUT, "the sampler is of another vocabulary");
    for (int64_t i = 0; i < r->prompt_length; i++) {
        if (is_padding(r, i) && r->scores_prompt)
            return tw_fail(error, TW_ERROR_INPUT, "a prompt with padding cannot be scored");
        if (!is_padding(r, i) && (r->prompt[i] < 0 || r->prompt[i] >= shared->vocabulary))
            return tw_fail(error, TW_ERROR_INDEX,
                           "the token %" PRId64 " is not among the vocabulary's %" PRId64,
                           r->prompt[i], shared->vocabulary);
    }
    return true;
}

/* Padding in front changes nothing but the numbers of the keys, and so their sums' order. */
static bool take_prompt(tw_answer *answer, const tw_request *request, tw_error *error) {
    int64_t first = 0;
    while (first < request->prompt_length - 1 && is_padding(request, first))
        first++;
    bool taken =
        tw_sequence_append(answer->history, request->prompt, request->prompt_length, error);
    for (int64_t i = first; taken && i < request->prompt_length; i++) {
        const int64_t token = is_padding(request, i) ? TW_NO_TOKEN : request->prompt[i];
        taken = tw_sequence_append(answer->scheduled.tokens, &token, 1, error);
    }
    answer->scheduled.prompt_length = request->prompt_length - first;
    return taken;
}

/* The answer's last token is never run, and needs no place. */
static bool make_page_table(tw_answer *answer, const tw_answering *shared, tw_error *error) {
    tw_scheduled *own = &answer->scheduled;
    if (own->prompt_length > shared->capacity)
        return tw_fail(error, TW_ERROR_MEMORY,
                       "the prompt has %" PRId64 " tokens, and the KV cache's budget holds %" PRId64
                       ": raise it or, if the model has a sliding window, lower chunk_tokens",
                       own->prompt_length, shared->capacity);
    own->longest = own->prompt_length + tw_min(tw_max(answer->request.max_new_tokens - 1, 0),
                                               shared->capacity - own->prompt_length);
    own->first_wanted = answer->request.scores_prompt ? 0 : own->prompt_length - 1;
    own->pages.numbers =
        calloc((size_t)(tw_pages_for(own->longest) * shared->groups) + 1, sizeof(int64_t));
    return own->pages.numbers || tw_fail_memory(error);
}

tw_answer *tw_answer_create(const tw_answering *shared, const tw_request *request,
                            tw_error *error) {
    if (!check_request(shared, request, error)) return NULL;
    const size_t stop_bytes = (size_t)request->stop_token_count * sizeof(int64_t);
    tw_answer *answer = calloc(1, sizeof *answer + stop_bytes);
    if (!answer) return tw_no_memory(error);
    answer->request = *request;
    answer->request.prompt = NULL;
    answer->request.is_token = NULL;
    answer->request.salt = answer->scheduled.salt;
    answer->request.stop_tokens = answer->stop_tokens;
    if (stop_bytes > 0) memcpy(answer->stop_tokens, request->stop_tokens, stop_bytes);
    if (request->salt) memcpy(answer->scheduled.salt, request->salt, strlen(request->salt) + 1);
    answer->request.source = NULL;
    if (request->source)
        answer->scheduled.source = tw_source_create(shared->source, request->source, error);
    if (!tw_failed(error)) answer->history = tw_sequence_create(NULL, error);
    if (answer->history) answer->scheduled.tokens = tw_sequence_create(NULL, error);
    if (answer->scheduled.tokens && take_prompt(answer, request, error) &&
        make_page_table(answer, shared, error))
        return answer;
    tw_answer_free(answer);
    return NULL;
}

void tw_answer_free(tw_answer *answer) {
    tw_sequence_free(answer->history);
    tw_sequence_free(answer->scheduled.tokens);
    tw_source_free(answer->scheduled.source);
    free(answer->scheduled.pages.numbers);
    free(answer);
}

/* Events */

static tw_event event_of(const tw_answer *answer, int64_t token, const float *logits) {
    return (tw_event){.request = answer->scheduled.number,
                      .reused_tokens = tw_max(answer->scheduled.reused, 0),
                      .chosen.token = token,
                      .logits = logits};
}

tw_event tw_answer_failure(const tw_answer *answer) {
    tw_event event = event_of(answer, TW_NO_TOKEN, NULL);
    event.finish = TW_FINISH_ERROR;
    event.error = &answer->error;
    return event;
}

/* Of equal logits, the lower token comes first. */
static void find_top(const float *logits, int64_t vocabulary, int count, tw_logprob *top) {
    for (int64_t token = 0; count > 0 && token < vocabulary; token++) {
        if (token >= count && logits[token] <= top[count - 1].logprob) continue;
        int64_t place = token < count ? token : count - 1;
        for (; place > 0 && top[place - 1].logprob < logits[token]; place--)
            top[place] = top[place - 1];
        top[place] = (tw_logprob){token, logits[token]};
    }
}

static void add_logprobs(tw_event *event, int64_t vocabulary, int most) {
    const float *logits = event->logits;
    event->top_count = (int)tw_min(tw_min(most, TW_MAX_TOP_LOGPROBS), vocabulary);
    find_top(logits, vocabulary, event->top_count, event->top);
    float greatest = -INFINITY;
    for (int64_t token = 0; token < vocabulary; token++)
        greatest = logits[token] > greatest ? logits[token] : greatest;
    double total = 0;
    for (int64_t token = 0; token < vocabulary; token++)
        total += expf(logits[token] - greatest);
    const double shift = greatest + log(total);
    event->chosen.logprob = (float)(logits[event->chosen.token] - shift);
    for (int i = 0; i < event->top_count; i++)
        event->top[i].logprob = (float)(event->top[i].logprob - shift);
}

/* The logits without the tokens that the request rules out. NULL on failure. */
static const float *constrain(tw_answer *answer, const tw_answering *shared, const float *logits) {
    const tw_request *request = &answer->request;
    int64_t length;
    const int64_t *history = tw_sequence_tokens(answer->history, &length);
    memset(shared->allowed, 0, (size_t)tw_ceil_div(shared->vocabulary, 8));
    const bool is_known = request->constrain(
        request->context, answer->new_tokens > 0 ? history[length - 1] : TW_NO_TOKEN,
        shared->allowed);
    bool allows_any = false;
    for (int64_t token = 0; is_known && token < shared->vocabulary; token++) {
        const bool is_allowed = shared->allowed[token / 8] >> token % 8 & 1;
        shared->constrained[token] = is_allowed ? logits[token] : -INFINITY;
        allows_any |= is_allowed;
    }
    if (allows_any) return shared->constrained;
    tw_error_set(&answer->error, TW_ERROR_HOST, "the request's constraint %s",
                 is_known ? "allows no token" : "failed");
    return NULL;
}

static tw_event next_token(tw_answer *answer, const tw_answering *shared, const float *logits) {
    const tw_request *request = &answer->request;
    const float *scores = request->constrain ? constrain(answer, shared, logits) : logits;
    if (!scores) return tw_answer_failure(answer);
    tw_history history;
    history.tokens = tw_sequence_tokens(answer->history, &history.length);
    history.prompt_length = request->prompt_length;
    const int64_t token = tw_sampler_choose_in(request->sampler ? request->sampler : shared->greedy,
                                               shared->greedy, scores, history, &answer->error);
    if (token == TW_NO_TOKEN || !tw_sequence_append(answer->history, &token, 1, &answer->error))
        return tw_answer_failure(answer);
    tw_event event = event_of(answer, token, logits);
    if (request->wants_logprobs) add_logprobs(&event, shared->vocabulary, request->top_logprobs);
    if (++answer->new_tokens == request->max_new_tokens) event.finish = TW_FINISH_LENGTH;
    for (int i = 0; i < request->stop_token_count; i++)
        if (request->stop_tokens[i] == token) event.finish = TW_FINISH_STOP;
    return event;
}

/* Makes the token the sequence's last, in the place of any guesses. False on failure. */
static bool end_with(tw_answer *answer, int64_t token) {
    tw_scheduled *own = &answer->scheduled;
    tw_drop_guesses(own);
    if (own->prompt_length + answer->new_tokens > own->longest)
        return tw_fail(&answer->error, TW_ERROR_MEMORY,
                       "the sequence has outgrown the KV cache's budget, at %" PRId64 " tokens",
                       own->longest);
    return tw_sequence_append(own->tokens, &token, 1, &answer->error);
}

int64_t tw_answer_advance(tw_answer *answer, const tw_answering *shared,
                          const tw_batch_entry *entry, const float *logits, tw_event *events,
                          int64_t *computed) {
    tw_scheduled *own = &answer->scheduled;
    tw_event *next = events;
    *computed = entry->count - entry->wanted;
    for (; *computed < entry->count; logits += shared->vocabulary) {
        const int64_t place =
            entry->past + ++*computed; /* of the token that these logits are for */
        if (place < own->prompt_length) {
            *next = event_of(answer, entry->tokens[place], logits);
            next->is_of_prompt = true;
            add_logprobs(next++, shared->vocabulary, answer->request.top_logprobs);
            continue;
        }
        if (answer->request.max_new_tokens == 0) {
            *next = event_of(answer, TW_NO_TOKEN, NULL);
            next++->finish = TW_FINISH_LENGTH;
            break;
        }
        const tw_event event = *next++ = next_token(answer, shared, logits);
        if (event.finish) break;
        if (own->guesses > 0 && entry->tokens[place] == event.chosen.token) {
            own->guesses--;
            continue;
        }
        if (!end_with(answer, event.chosen.token)) *next++ = tw_answer_failure(answer);
        break;
    }
    return next - events;
}
