/* An MPI job with the fault that its argument names, or its healthy twin. Work is sleep, so load changes little.
 * With a second argument, each rank prints its number and PID, and waits until a file of that name exists.
 * A comment that starts with @ marks a line for the tests. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { STEPS = 12, POLLING_STEPS = 40, STEP_US = 120000, LATE_RANK = 1, TAG = 7 };

__attribute__((noinline)) static void poll_for(MPI_Request *request)
{
    for (int done = 0; !done;)
        MPI_Test(request, &done, MPI_STATUS_IGNORE); /* @poll */
}

static void solve(int rank, int late, int polling)
{
    for (int step = 0; step < (polling ? POLLING_STEPS : STEPS); step++) {
        int one = 1, sum;
        usleep(late && rank != LATE_RANK ? STEP_US / 20 : STEP_US);
        if (polling) {
            MPI_Request request;
            MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
            poll_for(&request);
        } else {
            MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); /* @wait */
        }
    }
}

/* Apart from main: behind a return probe, `stuck` finds a call only if its caller has no other to the same function. */
__attribute__((noinline)) static void deadlock(void)
{
    int rank, message;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Recv(&message, 1, MPI_INT, 1 - rank, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* @deadlock */
}

/* Rank 0 waits for a message that rank 1 never sends. Each rank prints a line first. */
static void hang(int rank, const char *fault)
{
    int message;
    /* One write: MPICH leaves stdout unbuffered, and the lines of puts would mix between ranks. */
    dprintf(STDOUT_FILENO, "hanging\n");
    if (strstr(fault, "deadlock")) {
        deadlock();
    } else if (rank == 1) {
        sleep(200); /* @sleep */
    } else if (strstr(fault, "polling")) {
        MPI_Request request;
        MPI_Irecv(&message, 1, MPI_INT, 1, TAG, MPI_COMM_WORLD, &request);
        poll_for(&request);
    } else {
        MPI_Recv(&message, 1, MPI_INT, 1, TAG + 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* @hang */
    }
}

int main(int argc, char **argv)
{
    const char *fault = argv[1];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* Ends the job if the test does not. */
    alarm(170);
    if (argc > 2) {
        printf("%d %d\n", rank, getpid());
        fflush(stdout);
        while (access(argv[2], F_OK))
            usleep(5000);
    }
    if (strstr(fault, "hang") || strstr(fault, "deadlock"))
        hang(rank, fault);
    do
        solve(rank, strstr(fault, "late") != NULL, strstr(fault, "polling") != NULL);
    while (strstr(fault, "endless"));
    /* The others wait for this in MPI_Finalize. */
    if (strstr(fault, "epilogue") && rank == 0)
        sleep(1);
    MPI_Finalize();
    return 0;
}
