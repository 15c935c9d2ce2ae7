/* Posting and collecting messages. A rank publishes with a release store of a number, and its
 * readers wait on that with acquire loads; nothing else is shared. */
#include "comm/channel.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>

#include "base/clock.h"

/* A wait spins for the gaps within a step, and then yields, so that more ranks than processors
 * make progress. A long one naps, and then also looks at the clock and at the other process. */
enum { SPINS = 512, YIELDS = 20000, NAP_NANOSECONDS = 200000 };

static tw_window *own_window(const tw_channel *channel) {
    return channel->peers[channel->group.position].window;
}

static uint64_t number_of(const tw_channel *channel, uint64_t count) {
    return (channel->run << TW_RUN_SHIFT) + count - channel->posted_before_run;
}

static uint64_t end_of_run(const tw_channel *channel) {
    return (channel->run + 1) << TW_RUN_SHIFT;
}

/* Failures */

static TW_PRINTF(3) bool break_channel(tw_channel *channel, tw_error *error, const char *format,
                                       ...) {
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    tw_error_set(&channel->broken, TW_ERROR_RANK,
                 "the ranks are out of step, and must be started anew: earlier, %s", cause);
    return tw_fail(error, TW_ERROR_RANK, "%s", cause);
}

static bool check_signature(const tw_channel *channel, int position, uint64_t theirs,
                            tw_error *error) {
    if (theirs == channel->signature) return true;
    return tw_fail(error, TW_ERROR_RANK, "rank %d %s than rank %d", channel->group.ranks[position],
                   theirs >> 32 != channel->signature >> 32
                       ? "has other options, or another kernel set (see TENSORWELD_ISA),"
                       : "runs another graph, or other sizes or tokens,",
                   channel->group.ranks[channel->group.position]);
}

/* Ranks that share memory */

typedef struct waiting {
    int position;
    int rounds;
    double deadline; /* in ms */
    bool gone;
} waiting;

/* False if there is no use in waiting on. A rank may post and leave at once, so the caller gets one
 * more look after it is found gone. */
static bool wait_a_little(tw_channel *channel, waiting *wait, tw_error *error) {
    const tw_peer *peer = &channel->peers[wait->position];
    const int rank = channel->group.ranks[wait->position];
    if (wait->gone)
        return break_channel(channel, error, "rank %d has exited, or freed its engine", rank);
    if (wait->rounds < SPINS) {
        tw_spin_once();
    } else if (wait->rounds < SPINS + YIELDS) {
        sched_yield();
    } else {
        struct stat status;
        if (wait->deadline == 0) wait->deadline = tw_now_ms() + 1e3 * channel->seconds;
        if (tw_now_ms() > wait->deadline)
            return break_channel(channel, error,
                                 "rank %d did not answer within %g s (see the option timeout)",
                                 rank, channel->seconds);
        wait->gone =
            *peer->path && (stat(peer->path, &status) != 0 || status.st_ino != peer->inode);
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
        return true;
    }
    wait->rounds++;
    return true;
}

static int find_slot(tw_window *window, uint64_t number) {
    for (int slot = 0; slot < TW_SLOTS; slot++)
        if (atomic_load_explicit(&window->posted[slot], memory_order_acquire) == number)
            return slot;
    return -1;
}

static const char *await_message(tw_channel *channel, int position, uint64_t number,
                                 tw_error *error) {
    tw_window *window = channel->peers[position].window;
    for (waiting wait = {.position = position};;) {
        bool ended =
            wait.rounds >= SPINS &&
            atomic_load_explicit(&window->released, memory_order_acquire) >= end_of_run(channel);
        int slot = find_slot(window, number);
        if (slot >= 0) {
            uint64_t signature =
                atomic_load_explicit(&window->signatures[slot], memory_order_relaxed);
            return check_signature(channel, position, signature, error) ? window->slots[slot]
                                                                        : NULL;
        }
        if (ended)
            tw_error_set(error, TW_ERROR_RANK, "rank %d has failed in this call",
                         channel->group.ranks[position]);
        if (ended || !wait_a_little(channel, &wait, error)) return NULL;
    }
}

static bool await_release(tw_channel *channel, int position, uint64_t number, tw_error *error) {
    tw_peer *peer = &channel->peers[position];
    for (waiting wait = {.position = position}; peer->released < number;) {
        peer->released = atomic_load_explicit(&peer->window->released, memory_order_acquire);
        if (peer->released < number && !wait_a_little(channel, &wait, error)) return false;
    }
    return true;
}

/* Ranks behind the transport */

typedef struct messages {
    tw_message items[TW_MAX_GROUP];
    int count;
} messages;

static void add_message(messages *list, int rank, void *base, tw_interval bytes) {
    if (tw_length(bytes) > 0)
        list->items[list->count++] =
            (tw_message){rank, (char *)base + bytes.begin, (size_t)tw_length(bytes)};
}

static bool lose_transport(tw_channel *channel, tw_error *error) {
    channel->abandoned = true;
    return break_channel(
        channel, error,
        "a rank has failed or exited, or did not answer within %g s (see the option timeout)",
        channel->seconds);
}

static bool start_exchange(tw_channel *channel, const messages *sends, const messages *receives,
                           void **exchange, tw_error *error) {
    const tw_transport *transport = channel->transport;
    if (sends->count + receives->count == 0) return true;
    *exchange = transport->start(transport->context, sends->items, sends->count, receives->items,
                                 receives->count);
    return *exchange || lose_transport(channel, error);
}

static bool finish_exchange(tw_channel *channel, void **exchange, tw_error *error) {
    const tw_transport *transport = channel->transport;
    void *started = *exchange;
    *exchange = NULL;
    return !transport || !started ||
           transport->finish(transport->context, started,
                             tw_failed(&channel->broken) ? 0 : channel->seconds) ||
           lose_transport(channel, error);
}

bool tw_channel_swap(tw_channel *channel, char *all, size_t bytes, tw_error *error) {
    const tw_group *group = &channel->group;
    const tw_interval whole = {0, (int64_t)bytes};
    messages sends = {0}, receives = {0};
    for (int i = 0; i < group->count; i++) {
        if (i == group->position) continue;
        add_message(&sends, group->ranks[i], all + (size_t)group->position * bytes, whole);
        add_message(&receives, group->ranks[i], all + (size_t)i * bytes, whole);
    }
    void *exchange = NULL;
    return start_exchange(channel, &sends, &receives, &exchange, error) &&
           finish_exchange(channel, &exchange, error);
}

/* Runs */

/* A transport cannot take messages whose sizes disagree, so where there is one, all ranks first
 * compare their signatures through it. */
bool tw_channel_begin(tw_channel *channel, tw_run_signature signature, tw_error *error) {
    channel->run++;
    channel->posted_before_run = channel->collected = channel->posted;
    channel->signature = (uint64_t)signature.settings << 32 | signature.work;
    if (tw_failed(&channel->broken))
        return tw_fail(error, TW_ERROR_RANK, "%s", channel->broken.message);
    if (!channel->transport) return true;

    uint64_t *signatures = own_window(channel)->swapped;
    signatures[channel->group.position] = channel->signature;
    bool agreed = tw_channel_swap(channel, (char *)signatures, sizeof *signatures, error);
    for (int i = 0; agreed && i < channel->group.count; i++)
        agreed = check_signature(channel, i, signatures[i], error);
    return agreed;
}

void tw_channel_end(tw_channel *channel, bool succeeded) {
    tw_error ignored = {0};
    if (channel->transport && !succeeded)
        break_channel(channel, &ignored, "a call failed on the way");
    for (; channel->collected < channel->posted; channel->collected++)
        finish_exchange(channel, &channel->exchanges[channel->collected % TW_SLOTS], &ignored);
    atomic_store_explicit(&own_window(channel)->released, end_of_run(channel),
                          memory_order_release);
}

/* Messages */

char *tw_channel_slot(tw_channel *channel, tw_error *error) {
    tw_window *window = own_window(channel);
    const uint64_t slot = channel->posted % TW_SLOTS;
    for (int i = 0; i < channel->group.count; i++)
        if (i != channel->group.position && !channel->peers[i].is_remote &&
            !await_release(channel, i, channel->held[slot], error))
            return NULL;
    return window->slots[slot];
}

bool tw_channel_post(tw_channel *channel, const tw_interval *sent, const tw_interval *received,
                     tw_error *error) {
    tw_window *window = own_window(channel);
    const uint64_t slot = channel->posted++ % TW_SLOTS;
    channel->held[slot] = number_of(channel, channel->posted);
    atomic_store_explicit(&window->signatures[slot], channel->signature, memory_order_relaxed);
    atomic_store_explicit(&window->posted[slot], channel->held[slot], memory_order_release);
    if (!channel->transport) return true;

    messages sends = {0}, receives = {0};
    for (int i = 0; i < channel->group.count; i++) {
        if (!channel->peers[i].is_remote) continue;
        add_message(&sends, channel->group.ranks[i], window->slots[slot], sent[i]);
        add_message(&receives, channel->group.ranks[i], channel->peers[i].window->slots[slot],
                    received[i]);
    }
    return start_exchange(channel, &sends, &receives, &channel->exchanges[slot], error);
}

bool tw_channel_collect(tw_channel *channel, const char **slots, tw_error *error) {
    const uint64_t slot = channel->collected++ % TW_SLOTS;
    if (!finish_exchange(channel, &channel->exchanges[slot], error)) return false;
    for (int i = 0; i < channel->group.count; i++) {
        const tw_peer *peer = &channel->peers[i];
        slots[i] = peer->is_remote || i == channel->group.position
                       ? peer->window->slots[slot]
                       : await_message(channel, i, channel->held[slot], error);
        if (!slots[i]) return false;
    }
    return true;
}

void tw_channel_release(tw_channel *channel) {
    atomic_store_explicit(&own_window(channel)->released, number_of(channel, channel->collected),
                          memory_order_release);
}
