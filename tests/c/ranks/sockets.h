/* A transport over pairs of sockets, for ranks that are threads or forked processes. */
#ifndef TW_TESTS_SOCKETS_H
#define TW_TESTS_SOCKETS_H

#include "helpers.h"

enum { MOST_RANKS = 5 };

/* One rank's ends, by peer. */
typedef struct sockets {
    int ends[MOST_RANKS];
    size_t bytes_sent;
} sockets;

void sockets_connect(sockets *ranks, int count);
void sockets_close(sockets *own);
tw_transport sockets_transport(sockets *own, int rank, int count);

#endif
