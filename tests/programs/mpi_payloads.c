/* On three ranks: each way in which an MPI call states its payload. */
#include <mpi.h>

#include "ledger.h"

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
/* Where the standard says that a buffer, a count and a type are ignored. */
#define NOTHING NULL, 12345, MPI_DATATYPE_NULL

static int rank, next, previous;
static double out[4096], in[4096];
static MPI_Request request;
static const int counts[] = {2, 3, 5}, places[] = {0, 16, 32};

static void finish(void)
{
	CALL(MPI_Wait, &request, IGNORE);
}

static void pass_on(int count, MPI_Datatype type, int bytes)
{
	MOVE(bytes, MPI_Irecv, in, count, type, previous, 0, WORLD, &request);
	TO(next, bytes, MPI_Send, out, count, type, next, 0, WORLD);
	finish();
}

static void point_to_point(void)
{
	MPI_Message message;

	pass_on(0, MPI_INT, 0);
	pass_on(255, MPI_BYTE, 255);
	pass_on(128, MPI_SHORT, 256);
	pass_on(257, MPI_CHAR, 257);
	pass_on(100, MPI_DOUBLE, 800);
	pass_on(3, MPI_C_DOUBLE_COMPLEX, 48);
	pass_on(5, MPI_2INT, 40);
	pass_on(5, MPI_DOUBLE_INT, 60); /* its padding is no payload */

	TO(next, 28, MPI_Issend, out, 7, MPI_INT, next, 1, WORLD, &request);
	MOVE(4000, MPI_Recv, in, 1000, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, IGNORE);
	finish();
	TO(next, 36, MPI_Isend, out, 9, MPI_FLOAT, next, 2, WORLD, &request);
	CALL(MPI_Mprobe, previous, 2, WORLD, &message, IGNORE);
	MOVE(40, MPI_Mrecv, in, 10, MPI_FLOAT, &message, IGNORE);
	finish();
	TO(next, 88, MPI_Sendrecv, out, 11, MPI_LONG, next, 3, in, 99, MPI_LONG, previous, 3, WORLD, IGNORE);
	TO(previous, 52, MPI_Sendrecv_replace, in, 13, MPI_INT, previous, 4, next, 4, WORLD, IGNORE);
	MOVE(0, MPI_Send, out, 100, MPI_INT, MPI_PROC_NULL, 0, WORLD);
	MOVE(0, MPI_Recv, in, 100, MPI_INT, MPI_PROC_NULL, 0, WORLD, IGNORE);
}

static void derived_types(void)
{
	MPI_Datatype type, types[40];

	/* Each has the handle that the one before had. */
	for (int blocks = 2; blocks < 5; blocks++) {
		CALL(MPI_Type_vector, blocks, 3, 7, MPI_DOUBLE, &type);
		CALL(MPI_Type_commit, &type);
		pass_on(2, type, 2 * blocks * 3 * 8);
		CALL(MPI_Type_free, &type);
	}
	CALL(MPI_Type_create_struct, 2, (int[]){1, 2}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE}, &type);
	CALL(MPI_Type_commit, &type);
	pass_on(4, type, 4 * 17);
	/* More than MPICH's first pool holds. */
	for (int i = 0; i < 40; i++)
		CALL(MPI_Type_contiguous, i + 1, MPI_INT, &types[i]);
	CALL(MPI_Type_commit, &types[39]);
	pass_on(3, types[39], 3 * 40 * 4);
	MOVE(160, MPI_Bcast, out, 1, types[39], 0, WORLD);
}

static void persistent_requests(void)
{
	MPI_Request both[2];
	MPI_Status statuses[2];

	CALL(MPI_Recv_init, in, 50, MPI_INT, previous, 5, WORLD, &both[0]);
	CALL(MPI_Send_init, out, 30, MPI_INT, next, 5, WORLD, &both[1]);
	note_peer("to", next, 120);
	MOVE(320, MPI_Startall, 2, both);
	CALL(MPI_Waitall, 2, both, statuses);
	MOVE(200, MPI_Start, &both[0]);
	TO(next, 120, MPI_Start, &both[1]);
	CALL(MPI_Waitall, 2, both, statuses);
}

static void collectives(void)
{
	int own = counts[rank], same[] = {own, own, own}, pairs[] = {rank + 1, rank + 2, rank + 3};
	MPI_Datatype types[] = {MPI_CHAR, MPI_INT, MPI_DOUBLE}, mine[] = {types[rank], types[rank], types[rank]};
	const int offsets[] = {0, 64, 128};

	MOVE(24, MPI_Bcast, out, 6, MPI_INT, 1, WORLD);
	MOVE(56, MPI_Reduce, out, in, 7, MPI_DOUBLE, MPI_SUM, 2, WORLD);
	MOVE(64, MPI_Allreduce, MPI_IN_PLACE, in, 8, MPI_DOUBLE, MPI_SUM, WORLD);
	MOVE(36, MPI_Scan, out, in, 9, MPI_INT, MPI_SUM, WORLD);
	MOVE(40, MPI_Reduce_scatter, out, in, counts, MPI_INT, MPI_SUM, WORLD);
	MOVE(12, MPI_Reduce_scatter_block, out, in, 3, MPI_INT, MPI_SUM, WORLD);
	MOVE(20, MPI_Allgather, out, 5, MPI_INT, in, 5, MPI_INT, WORLD);
	MOVE(48, MPI_Allgather, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, in, 6, MPI_DOUBLE, WORLD);
	MOVE(28, MPI_Alltoall, out, 7, MPI_INT, in, 7, MPI_INT, WORLD);
	MOVE(own * 4, MPI_Allgatherv, out, own, MPI_INT, in, counts, places, MPI_INT, WORLD);
	MOVE(own * 8, MPI_Allgatherv, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, in, counts, places, MPI_DOUBLE, WORLD);
	MOVE(80, MPI_Alltoallv, out, counts, places, MPI_DOUBLE, in, same, places, MPI_DOUBLE, WORLD);
	MOVE((3 * rank + 6) * 4, MPI_Alltoallv, MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, in, pairs, places, MPI_INT, WORLD);
	MOVE(2 + 12 + 40, MPI_Alltoallw, out, counts, offsets, types, in, same, offsets, mine, WORLD);
	if (rank == 1) {
		MOVE(16, MPI_Gather, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, in, 4, MPI_INT, 1, WORLD);
		MOVE(own * 8, MPI_Gatherv, out, own, MPI_DOUBLE, in, counts, places, MPI_DOUBLE, 1, WORLD);
		MOVE(own * 4, MPI_Gatherv, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, in, counts, places, MPI_INT, 1, WORLD);
		MOVE(72, MPI_Scatter, out, 9, MPI_DOUBLE, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, 1, WORLD);
		MOVE(40, MPI_Scatterv, out, counts, places, MPI_INT, in, own, MPI_INT, 1, WORLD);
	} else {
		MOVE(16, MPI_Gather, out, 4, MPI_INT, NOTHING, 1, WORLD);
		MOVE(own * 8, MPI_Gatherv, out, own, MPI_DOUBLE, NULL, NULL, NULL, MPI_DATATYPE_NULL, 1, WORLD);
		MOVE(own * 4, MPI_Gatherv, out, own, MPI_INT, NULL, NULL, NULL, MPI_DATATYPE_NULL, 1, WORLD);
		MOVE(72, MPI_Scatter, NOTHING, in, 9, MPI_DOUBLE, 1, WORLD);
		MOVE(0, MPI_Scatterv, NULL, NULL, NULL, MPI_DATATYPE_NULL, in, own, MPI_INT, 1, WORLD);
	}
	MOVE(44, MPI_Iallreduce, out, in, 11, MPI_INT, MPI_SUM, WORLD, &request);
	finish();
	MOVE(20, MPI_Ialltoallv, out, counts, places, MPI_SHORT, in, same, places, MPI_SHORT, WORLD, &request);
	finish();
}

static void neighbours(void)
{
	MPI_Comm ring, copy, star, fan;
	/* The arrays go on past the last neighbour, so that a sum of too many would show. */
	const int sent[] = {2, 5, 100}, received[] = {5, 2}, three[] = {3, 3, 100}, ones[] = {1, 1};
	const MPI_Aint offsets[] = {0, 64};

	CALL(MPI_Cart_create, WORLD, 1, (int[]){3}, (int[]){1}, 0, &ring);
	MOVE(16, MPI_Neighbor_alltoall, out, 4, MPI_INT, in, 4, MPI_INT, ring);
	MOVE(28, MPI_Neighbor_alltoallv, out, sent, places, MPI_INT, in, received, places, MPI_INT, ring);
	MOVE(2 + 40, MPI_Neighbor_alltoallw, out, sent, offsets, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE}, in, received, offsets,
	     (MPI_Datatype[]){MPI_DOUBLE, MPI_CHAR}, ring);

	/* A copy has the topology too. MPICH keeps that among the attributes, so this one gets another. */
	int key;
	CALL(MPI_Comm_dup, ring, &copy);
	CALL(MPI_Comm_create_keyval, MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &key, NULL);
	CALL(MPI_Comm_set_attr, copy, key, in);
	MOVE(56, MPI_Ineighbor_alltoallv, out, sent, places, MPI_DOUBLE, in, received, places, MPI_DOUBLE, copy, &request);
	finish();

	/* Rank 1 is the middle of a star. */
	CALL(MPI_Graph_create, WORLD, 3, (int[]){1, 3, 4}, (int[]){1, 0, 2, 1}, 0, &star);
	MOVE(rank == 1 ? 24 : 12, MPI_Neighbor_alltoallv, out, three, places, MPI_INT, in, three, places, MPI_INT, star);

	/* Rank 0 sends to the other two, which send to nobody. */
	CALL(MPI_Dist_graph_create_adjacent, WORLD, rank > 0, (int[]){0}, ones, rank ? 0 : 2, (int[]){1, 2}, ones, MPI_INFO_NULL, 0,
	     &fan);
	MOVE(rank ? 0 : 12, MPI_Neighbor_alltoallv, out, three, places, MPI_SHORT, in, three, places, MPI_SHORT, fan);
}

/* Rank 0 is one group, and the other two are the other. */
static void intercommunicator(void)
{
	MPI_Comm half, inter;

	CALL(MPI_Comm_split, WORLD, rank > 0, rank, &half);
	CALL(MPI_Intercomm_create, half, 0, WORLD, !rank, 9, &inter);
	if (rank == 0) {
		MOVE(0, MPI_Gatherv, NOTHING, in, counts, places, MPI_INT, MPI_ROOT, inter);
		MOVE(24, MPI_Bcast, in, 3, MPI_DOUBLE, 1, inter);
		TO(2, 4, MPI_Send, out, 1, MPI_INT, 1, 0, inter);
	} else {
		MOVE(counts[rank - 1] * 4, MPI_Gatherv, out, counts[rank - 1], MPI_INT, NULL, NULL, NULL, MPI_INT, 0, inter);
		MOVE(rank == 2 ? 24 : 0, MPI_Bcast, out, 3, MPI_DOUBLE, rank == 2 ? MPI_ROOT : MPI_PROC_NULL, inter);
		if (rank == 2)
			MOVE(4, MPI_Recv, in, 1, MPI_INT, 0, 0, inter, IGNORE);
	}
}

/* The window's ranks are the world's, rotated by `shift`. Its communicator is gone before the window is used. */
static void one_sided(int shift)
{
	MPI_Comm rotated;
	MPI_Win window;
	void *base;
	int ahead = (next + shift) % 3, behind = (previous + shift) % 3;

	CALL(MPI_Comm_split, WORLD, 0, (rank + shift) % 3, &rotated);
	CALL(MPI_Win_allocate, 4096, 8, MPI_INFO_NULL, rotated, &base, &window);
	CALL(MPI_Comm_free, &rotated);
	CALL(MPI_Win_fence, 0, window);
	TO(next, 80, MPI_Put, out, 10, MPI_DOUBLE, ahead, 0, 10, MPI_DOUBLE, window);
	MOVE(0, MPI_Put, out, 10, MPI_DOUBLE, MPI_PROC_NULL, 0, 10, MPI_DOUBLE, window);
	FROM(next, 44, MPI_Get, in, 11, MPI_INT, ahead, 20, 11, MPI_INT, window);
	TO(previous, 48, MPI_Accumulate, out, 12, MPI_INT, behind, 40, 12, MPI_INT, MPI_SUM, window);
	TO(next, 52, MPI_Get_accumulate, NULL, 0, MPI_INT, in + 100, 13, MPI_INT, ahead, 60, 13, MPI_INT, MPI_NO_OP, window);
	TO(next, 8, MPI_Fetch_and_op, out, in + 200, MPI_LONG, ahead, 80, MPI_SUM, window);
	TO(previous, 4, MPI_Compare_and_swap, out, out + 1, in + 300, MPI_INT, behind, 90, window);
	CALL(MPI_Win_fence, 0, window);
	CALL(MPI_Win_lock_all, 0, window);
	TO(next, 16, MPI_Rput, out, 2, MPI_DOUBLE, ahead, 100, 2, MPI_DOUBLE, window, &request);
	finish();
	FROM(previous, 24, MPI_Rget, in, 3, MPI_DOUBLE, behind, 110, 3, MPI_DOUBLE, window, &request);
	finish();
	TO(next, 20, MPI_Raccumulate, out, 5, MPI_INT, ahead, 120, 5, MPI_INT, MPI_SUM, window, &request);
	finish();
	TO(previous, 28, MPI_Rget_accumulate, out, 7, MPI_INT, in, 7, MPI_INT, behind, 130, 7, MPI_INT, MPI_SUM, window, &request);
	finish();
	CALL(MPI_Win_unlock_all, window);
	CALL(MPI_Win_free, &window);
}

/* Both libraries do their I/O with calls of their own MPI. */
static void files(void)
{
	MPI_File file;

	CALL(MPI_File_open, WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
	MOVE(800, MPI_File_write_at_all, file, 800 * rank, out, 100, MPI_DOUBLE, IGNORE);
	MOVE(40, MPI_File_write_at, file, 800 * rank, out, 10, MPI_INT, IGNORE);
	MOVE(120, MPI_File_read_all, file, in, 30, MPI_INT, IGNORE);
	MOVE(7, MPI_File_read, file, in, 7, MPI_BYTE, IGNORE);
	MOVE(18, MPI_File_iread_at, file, 0, in, 9, MPI_SHORT, &request);
	finish();
	CALL(MPI_File_close, &file);
}

static void large_counts(void)
{
#if MPI_VERSION >= 4
	MPI_Count own = counts[rank];
	const MPI_Aint offsets[] = {0, 16, 32};

	note("move", "MPI_Irecv", 5000000000);
	MPI_Irecv_c(in, 5000000000, MPI_BYTE, previous, 6, WORLD, &request);
	TO(next, 8, MPI_Send, out, 8, MPI_BYTE, next, 6, WORLD);
	finish();
	note("move", "MPI_Alltoallv", 40);
	MPI_Alltoallv_c(out, (MPI_Count[]){2, 3, 5}, offsets, MPI_INT, in, (MPI_Count[]){own, own, own}, offsets, MPI_INT, WORLD);
	CALL(MPI_Allreduce_init, out, in, 17, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &request);
	MOVE(68, MPI_Start, &request);
	finish();
#endif
}

int main(int argc, char **argv)
{
	CALL(MPI_Init, &argc, &argv);
	CALL(MPI_Comm_rank, WORLD, &rank);
	next = (rank + 1) % 3;
	previous = (rank + 2) % 3;
	point_to_point();
	derived_types();
	persistent_requests();
	collectives();
	neighbours();
	intercommunicator();
	for (int shift = 0; shift < 3; shift++)
		one_sided(shift);
	files();
	large_counts();
	CALL(MPI_Finalize);
}
