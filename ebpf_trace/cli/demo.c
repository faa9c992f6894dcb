// Heat spreading over a ring of slabs, one for each MPI rank, with a planted fault: one rank refines far more cells.
// It prints "ready" once every rank runs, and ends when its input does.
#include <math.h>
#include <mpi.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ROWS = 16, COLUMNS = 1024, SLOW_RANK = 2, ROW_US = 600, CELLS = 200000, SLOWDOWN = 12 };

static double heat[ROWS + 2][COLUMNS], next[ROWS + 2][COLUMNS];
static int rank, ranks;

static void sleep_us(long us) { nanosleep(&(struct timespec){.tv_nsec = us * 1000}, NULL); }

// Open MPI waits by spinning on this call. Sleeping instead leaves a small machine idle.
int sched_yield(void) {
    sleep_us(50);
    return 0;
}

static void exchange_halos(void) {
    int above = (rank + ranks - 1) % ranks, below = (rank + 1) % ranks;
    MPI_Request requests[4];
    MPI_Status statuses[4];
    MPI_Irecv(heat[0], COLUMNS, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(heat[ROWS + 1], COLUMNS, MPI_DOUBLE, below, 1, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(heat[ROWS], COLUMNS, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(heat[1], COLUMNS, MPI_DOUBLE, above, 1, MPI_COMM_WORLD, &requests[3]);
    MPI_Waitall(4, requests, statuses);
}

// Returns the largest change. A sleep of uneven length stands for the bulk of each row's arithmetic.
static double relax(unsigned step) {
    double largest = 0;
#pragma omp parallel num_threads(2)
    {
        double change = 0;
#pragma omp for schedule(dynamic, 2)
        for (int row = 1; row <= ROWS; row++) {
            for (int at = 1; at < COLUMNS - 1; at++) {
                next[row][at] = (heat[row - 1][at] + heat[row + 1][at] + heat[row][at - 1] + heat[row][at + 1]) / 4;
                change = fmax(change, fabs(next[row][at] - heat[row][at]));
            }
            unsigned seed = (step * ranks + rank) * ROWS + row;
            sleep_us(ROW_US / 2 + rand_r(&seed) % ROW_US);
        }
#pragma omp critical
        largest = fmax(largest, change);
#pragma omp single
        memcpy(heat[1], next[1], ROWS * sizeof heat[1]);
    }
    return largest;
}

static __attribute__((noinline)) double refine_mesh(long cells) {
    double width = heat[1][1] + 1;
    for (long cell = 0; cell < cells; cell++) width = width / 1.5 + 1;
    return width;
}

static int input_has_ended(void) { return poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0) > 0; }

int main(int argc, char **argv) {
    int threading, done = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double *whole = malloc(ranks * ROWS * sizeof heat[1]);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        puts("ready");
        fflush(stdout);
    }
    for (unsigned step = 1; !done; step++) {
        heat[ROWS / 2][step % COLUMNS] = 100;
        exchange_halos();
        heat[1][0] = refine_mesh(CELLS * (rank == SLOW_RANK ? SLOWDOWN : 1));
        double change = relax(step), residual;
        MPI_Allreduce(&change, &residual, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (step % 4 == 0) {
            int share = ROWS * COLUMNS / ranks;
            MPI_Alltoall(heat[1], share, MPI_DOUBLE, whole, share, MPI_DOUBLE, MPI_COMM_WORLD);
        }
        if (step % 10 == 0) {
            done = rank == 0 && input_has_ended();
            MPI_Bcast(&done, 1, MPI_INT, 0, MPI_COMM_WORLD);
        }
        if (step % 25 == 0) {
            MPI_Gather(heat[1], ROWS * COLUMNS, MPI_DOUBLE, whole, ROWS * COLUMNS, MPI_DOUBLE, 0, MPI_COMM_WORLD);
            MPI_Barrier(MPI_COMM_WORLD);
        }
    }
    free(whole);
    MPI_Finalize();
}
