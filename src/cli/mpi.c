/* The command under mpirun. MPI's state belongs to a process, so it is kept out of the library. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

/* What each launcher tells a process: Open MPI's, those of the MPICH family and Slurm with PMI, and
 * then those that give no size. */
static const struct {
    const char *rank, *size;
} LAUNCHERS[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                 {"PMI_RANK", "PMI_SIZE"},
                 {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
                 {"PMIX_RANK", NULL},
                 {"PMI_ID", NULL}};

typedef struct launch {
    long rank, size;      /* the size is 0 if only MPI can tell it */
    const char *variable; /* that gave the rank */
} launch;

static launch launcher_says(void) {
    for (size_t i = 0; i < sizeof LAUNCHERS / sizeof *LAUNCHERS; i++) {
        const char *rank = getenv(LAUNCHERS[i].rank);
        const char *size = LAUNCHERS[i].size ? getenv(LAUNCHERS[i].size) : NULL;
        if (rank)
            return (launch){strtol(rank, NULL, 10), size ? strtol(size, NULL, 10) : 0,
                            LAUNCHERS[i].rank};
    }
    return (launch){.size = 1};
}

bool is_first_rank(void) {
    return launcher_says().rank == 0;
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

static int world_size(void) {
    int size = 1;
    if (is_started()) MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size;
}

bool has_other_ranks(void) {
    return world_size() > 1;
}

/* Under another MPI's launcher, each process starts a world of its own without a word. */
static bool check_world(launch launched, tw_error *error) {
    if (world_size() > launched.rank && world_size() >= launched.size) return true;
    char library[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    MPI_Get_library_version(library, &(int){0});
    MPI_Finalize();
    return fail(error, TW_ERROR_RANK,
                "the ranks cannot meet: their launcher (which set %s) is not that of this build's "
                "MPI (%.*s); use that MPI's mpirun, or build again with the launcher's MPI",
                launched.variable, (int)strcspn(library, ",\n"), library);
}

bool start_ranks(invocation *call, tw_error *error) {
    const launch launched = launcher_says();
    if (launched.size == 1) return true;
    if (MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0}) != MPI_SUCCESS)
        return fail(error, TW_ERROR_RANK, "MPI could not be started");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (!check_world(launched, error)) return false;
    if (!has_other_ranks()) return true;
    snprintf(call->ranks, sizeof call->ranks, "%d", world_size());
    memmove(call->options + 1, call->options, (size_t)call->option_count++ * sizeof *call->options);
    call->options[0] = (tw_option){"tp", call->ranks}; /* a later one wins */
    return is_first_rank() || freopen("/dev/null", "w", stdout) ||
           fail(error, TW_ERROR_INPUT, "cannot open /dev/null");
}

bool join_ranks(tw_engine *engine, tw_error *error) {
    if (!has_other_ranks()) return true;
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

bool has_other_ranks(void) {
    return false;
}

bool start_ranks(invocation *call, tw_error *error) {
    (void)call;
    return (launcher_says().size <= 1 && is_first_rank()) ||
           fail(error, TW_ERROR_UNSUPPORTED,
                "this build has no MPI: install the development package of the launcher's MPI "
                "(such as libopenmpi-dev or libmpich-dev), and build again");
}

bool join_ranks(tw_engine *engine, tw_error *error) {
    (void)engine, (void)error;
    return true;
}

bool follow_first_rank(bool choice) {
    return choice;
}

void end_ranks(bool succeeded) {
    (void)succeeded;
}

#endif
