/* The command under mpirun. MPI's state belongs to a process, so it is kept out of the library. */
#ifndef TW_CLI_MPI_H
#define TW_CLI_MPI_H

#include "cli/cli.h"

/* Starts MPI if a launcher has started several of this process, and fails if that is another MPI's.
 * `tp` then defaults to their number, and only the first keeps its standard output. */
bool start_ranks(invocation *call, tw_error *error);

/* These do what is right for a single process too. They come after start_ranks. */
bool has_other_ranks(void);
bool join_ranks(tw_engine *engine, tw_error *error);
bool is_first_rank(void);

/* The first rank's `choice`, for what all ranks must do alike. */
bool follow_first_rank(bool choice);

/* After a failure the other ranks may be gone, so this then waits for none. */
void end_ranks(bool succeeded);

#endif
