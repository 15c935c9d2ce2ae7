#include "cli/mpi.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long launcher_says(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

bool has_other_ranks(void) {
    return launcher_says("OMPI_COMM_WORLD_SIZE") > 1;
}

bool is_first_rank(void) {
    return launcher_says("OMPI_COMM_WORLD_RANK") == 0;
}

#ifdef TW_HAVE_MPI
#include <mpi.h>

typedef struct exchange {
    int count;
    MPI_Request requests[];
} exchange;

static bool is_started(void) {
    int started = 0;
    return MPI_Initialized(&started) == MPI_SUCCESS && started;
}

static void *start(void *context, const tw_message *sends, int send_count,
                   const tw_message *receives, int receive_count) {
    (void)context;
    exchange *begun =
        malloc(sizeof *begun + (size_t)(send_count + receive_count) * sizeof(MPI_Request));
    if (!begun) return NULL;
    begun->count = 0;
    int status = MPI_SUCCESS;
    for (const tw_message *m = receives; status == MPI_SUCCESS && m < receives + receive_count; m++)
        status = MPI_Irecv(m->data, (int)m->bytes, MPI_BYTE, m->peer, 0, MPI_COMM_WORLD,
                           &begun->requests[begun->count++]);
    for (const tw_message *m = sends; status == MPI_SUCCESS && m < sends + send_count; m++)
        status = MPI_Isend(m->data, (int)m->bytes, MPI_BYTE, m->peer, 0, MPI_COMM_WORLD,
                           &begun->requests[begun->count++]);
    if (status == MPI_SUCCESS) return begun;
    free(begun);
    return NULL; /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker): MPI itself has failed */
}

static bool finish(void *context, void *handle, double seconds) {
    (void)context;
    exchange *begun = handle;
    const double deadline = MPI_Wtime() + seconds;
    int completed = 0, status;
    do {
        status = MPI_Testall(begun->count, begun->requests, &completed, MPI_STATUSES_IGNORE);
    } while (status == MPI_SUCCESS && !completed && MPI_Wtime() < deadline);
    free(begun);
    return status == MPI_SUCCESS && completed;
}

bool has_mpi(void) {
    return true;
}

bool start_ranks(invocation *call, tw_error *error) {
    int provided;
    if (!has_other_ranks()) return true;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS)
        return fail(error, TW_ERROR_RANK, "MPI could not be started");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    memmove(call->options + 1, call->options, (size_t)call->option_count++ * sizeof *call->options);
    call->options[0] = (tw_option){"tp", getenv("OMPI_COMM_WORLD_SIZE")}; /* a later one wins */
    return is_first_rank() || freopen("/dev/null", "w", stdout) ||
           fail(error, TW_ERROR_INPUT, "cannot open /dev/null");
}

bool join_ranks(tw_engine *engine, tw_error *error) {
    if (!is_started()) return true;
    tw_transport transport = {.start = start, .finish = finish};
    MPI_Comm_rank(MPI_COMM_WORLD, &transport.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &transport.size);
    return tw_engine_join(engine, &transport, error);
}

bool follow_first_rank(bool choice) {
    return is_started() && MPI_Bcast(&choice, 1, MPI_C_BOOL, 0, MPI_COMM_WORLD) != MPI_SUCCESS
               ? false
               : choice;
}

void end_ranks(bool succeeded) {
    if (is_started() && succeeded) MPI_Finalize();
}

#else

bool has_mpi(void) {
    return false;
}

bool start_ranks(invocation *call, tw_error *error) {
    (void)call;
    return !has_other_ranks() || fail(error, TW_ERROR_UNSUPPORTED,
                                      "this build has no MPI: install Open MPI's development "
                                      "package (libopenmpi-dev), and build again");
}

bool join_ranks(tw_engine *engine, tw_error *error) {
    (void)engine;
    (void)error;
    return true;
}

bool follow_first_rank(bool choice) {
    return choice;
}

void end_ranks(bool succeeded) {
    (void)succeeded;
}

#endif
