/* Each rank calls 40 MPI functions twice a second, for ever. All are local, so that ranks can far outnumber cores. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

static void call_all(void)
{
	double in[8] = {0}, out[8] = {0};
	int n, counts[] = {8}, places[] = {0};
	MPI_Comm self = MPI_COMM_SELF;
	MPI_Datatype real = MPI_DOUBLE, type;
	MPI_Request requests[2];
	MPI_Status status;
	MPI_Group group;

	MPI_Comm_rank(self, &n);
	MPI_Comm_size(self, &n);
	MPI_Wtime();
	MPI_Comm_group(self, &group);
	MPI_Group_size(group, &n);
	MPI_Group_rank(group, &n);
	MPI_Group_free(&group);
	MPI_Type_contiguous(8, real, &type);
	MPI_Type_commit(&type);
	MPI_Type_size(type, &n);

	MPI_Type_free(&type);
	MPI_Send(out, 8, real, 0, 0, self);
	MPI_Probe(0, 0, self, &status);
	MPI_Iprobe(0, 0, self, &n, &status);
	MPI_Recv(in, 8, real, 0, 0, self, &status);
	MPI_Get_count(&status, real, &n);
	MPI_Sendrecv(out, 8, real, 0, 0, in, 8, real, 0, 0, self, &status);
	MPI_Irecv(in, 8, real, 0, 0, self, &requests[0]);
	MPI_Isend(out, 8, real, 0, 0, self, &requests[1]);
	MPI_Test(&requests[0], &n, &status);

	MPI_Waitany(2, requests, &n, &status);
	MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
	MPI_Testall(2, requests, &n, MPI_STATUSES_IGNORE);
	MPI_Ibarrier(self, &requests[0]);
	MPI_Wait(&requests[0], &status);
	MPI_Barrier(self);
	MPI_Bcast(out, 8, real, 0, self);
	MPI_Reduce(out, in, 8, real, MPI_SUM, 0, self);
	MPI_Allreduce(out, in, 8, real, MPI_SUM, self);
	MPI_Scan(out, in, 8, real, MPI_SUM, self);

	MPI_Exscan(out, in, 8, real, MPI_SUM, self);
	MPI_Reduce_scatter(out, in, counts, real, MPI_SUM, self);
	MPI_Gather(out, 8, real, in, 8, real, 0, self);
	MPI_Gatherv(out, 8, real, in, counts, places, real, 0, self);
	MPI_Scatter(out, 8, real, in, 8, real, 0, self);
	MPI_Scatterv(out, counts, places, real, in, 8, real, 0, self);
	MPI_Allgather(out, 8, real, in, 8, real, self);
	MPI_Allgatherv(out, 8, real, in, counts, places, real, self);
	MPI_Alltoall(out, 8, real, in, 8, real, self);
	MPI_Alltoallv(out, counts, places, real, in, counts, places, real, self);
}

int main(void)
{
	int rank;

	/* It returns once every rank has called it. */
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	if (!rank) {
		puts("ready");
		fflush(stdout);
	}
	for (;; usleep(500000))
		call_all();
}
