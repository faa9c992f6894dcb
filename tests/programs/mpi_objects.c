/* On 4 ranks: makes communicators and requests, prints their handles, and stays until it is killed. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define RECEIVES 20 /* more than MPICH has room for in its static array */

static char line[4096];

#define SAY(name, handle) \
    do { \
        uint64_t number = 0; \
        memcpy(&number, &(handle), sizeof(handle)); \
        sprintf(line + strlen(line), " %s=%lu", name, number); \
    } while (0)

int main(int argc, char **argv) {
    int me, x[RECEIVES + 2];
    MPI_Comm world = MPI_COMM_WORLD, half, shuffled, inter, copy;
    MPI_Request receives[RECEIVES], matched, inactive, null = MPI_REQUEST_NULL;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &me);
    MPI_Comm_split(world, me % 2, me, &half);
    MPI_Comm_set_name(half, "half\033[2J");
    MPI_Comm_split(world, 0, (int[]){2, 0, 3, 1}[me], &shuffled);
    MPI_Intercomm_create(half, 0, world, 1 - me % 2, 5, &inter);
    for (int i = 0; i < 12; i++)
        MPI_Comm_dup(world, &copy);
    for (int i = 0; i < RECEIVES; i++)
        MPI_Irecv(x + i, 1, MPI_INT, me ^ 1, i, world, receives + i);
    MPI_Irecv(x + RECEIVES, 1, MPI_INT, me, 99, world, &matched);
    MPI_Ssend(&me, 1, MPI_INT, me, 99, world);
    MPI_Recv_init(x + RECEIVES + 1, 1, MPI_INT, me, 98, world, &inactive);
    MPI_Barrier(world);

    sprintf(line, "rank=%d pid=%d", me, getpid());
    SAY("world", world);
    SAY("half", half);
    SAY("shuffled", shuffled);
    SAY("inter", inter);
    SAY("copy", copy);
    SAY("first", receives[0]);
    SAY("last", receives[RECEIVES - 1]);
    SAY("matched", matched);
    SAY("inactive", inactive);
    SAY("null", null);
    strcat(line, "\n");
    if (write(1, line, strlen(line)) > 0)
        pause();
}
