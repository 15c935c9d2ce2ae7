#include "sockets.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct exchange {
    int sends, count;
    tw_message messages[2 * MOST_RANKS];
} exchange;

void sockets_connect(sockets *ranks, int count) {
    for (int a = 0; a < count; a++)
        for (int b = 0; b < MOST_RANKS; b++)
            ranks[a].ends[b] = -1;
    for (int a = 0; a < count; a++) {
        for (int b = 0; b < a; b++) {
            int pair[2];
            REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
            ranks[a].ends[b] = pair[0];
            ranks[b].ends[a] = pair[1];
        }
    }
}

void sockets_close(sockets *own) {
    for (int i = 0; i < MOST_RANKS; i++) {
        if (own->ends[i] >= 0) close(own->ends[i]);
        own->ends[i] = -1;
    }
}

static void *start(void *context, const tw_message *sends, int send_count,
                   const tw_message *receives, int receive_count) {
    exchange *begun = calloc(1, sizeof *begun);
    for (int i = 0; begun && i < send_count + receive_count; i++) {
        begun->messages[begun->count++] = i < send_count ? sends[i] : receives[i - send_count];
        if (i < send_count) ((sockets *)context)->bytes_sent += sends[begun->sends++].bytes;
    }
    return begun;
}

static bool advance(int end, tw_message *message, bool sending) {
    ssize_t moved = sending ? send(end, message->data, message->bytes, MSG_NOSIGNAL)
                            : recv(end, message->data, message->bytes, 0);
    if (moved <= 0) return moved < 0 && errno == EAGAIN;
    message->data = (char *)message->data + moved;
    message->bytes -= (size_t)moved;
    return true;
}

/* Nothing moves before this, which is the latest that a transport may be. */
static bool finish(void *context, void *handle, double seconds) {
    exchange begun = *(exchange *)handle;
    free(handle);
    for (;;) {
        struct pollfd waits[2 * MOST_RANKS];
        nfds_t count = 0;
        for (int i = 0; i < begun.count; i++) {
            tw_message *message = &begun.messages[i];
            int end = ((sockets *)context)->ends[message->peer];
            if (message->bytes && !advance(end, message, i < begun.sends)) return false;
            if (message->bytes)
                waits[count++] = (struct pollfd){end, i < begun.sends ? POLLOUT : POLLIN, 0};
        }
        if (count == 0) return true;
        if (poll(waits, count, (int)(1000 * seconds)) <= 0) return false;
    }
}

tw_transport sockets_transport(sockets *own, int rank, int count) {
    return (tw_transport){rank, count, own, start, finish};
}
