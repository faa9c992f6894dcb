/*
 * A PMPI tool, for LD_PRELOAD, that counts what LAMMPS and HPC Challenge call. It shares nothing with the tracer: sizes
 * come from the MPI library itself. At exit it writes "name calls bytes" lines to counted.RANK, with -1 for no payload.
 */
#include <stdio.h>
#include <stdlib.h>

#include <mpi.h>

static struct tally {
	const char *name;
	long long calls, bytes;
} tallies[128];
static int used, world_rank = -1;

#define NO_PAYLOAD (-1LL)

static void add(struct tally **tally, const char *name, long long bytes)
{
	if (!*tally)
		(*tally = &tallies[used++])->name = name;
	(*tally)->calls++;
	(*tally)->bytes = bytes == NO_PAYLOAD ? NO_PAYLOAD : (*tally)->bytes + bytes;
}

static __attribute__((destructor)) void write_tallies(void)
{
	char path[32];

	sprintf(path, "counted.%d", world_rank);
	FILE *file = used ? fopen(path, "w") : NULL;

	for (int i = 0; i < used; i++)
		fprintf(file, "%s %lld %lld\n", tallies[i].name, tallies[i].calls, tallies[i].bytes);
}

static long long payload(long long count, MPI_Datatype type)
{
	int size;

	PMPI_Type_size(type, &size);
	return count * size;
}

static int rank_in(MPI_Comm comm)
{
	int rank;

	PMPI_Comm_rank(comm, &rank);
	return rank;
}

static long long sum(const int *counts, MPI_Comm comm)
{
	long long total = 0;
	int size;

	PMPI_Comm_size(comm, &size);
	while (size--)
		total += counts[size];
	return total;
}

/*
 * Every argument of these functions is an integer or a pointer, so passing twelve words on serves them all. The
 * assembler names keep these declarations apart from those of mpi.h.
 */
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define WRAP_AS(result, name, bytes)                                     \
	result real_##name(WORDS) __asm__("PMPI_" #name);                \
	result counted_##name(WORDS) __asm__("MPI_" #name);              \
	result counted_##name(WORDS)                                     \
	{                                                                \
		static struct tally *tally;                              \
		add(&tally, "MPI_" #name, bytes);                        \
		return real_##name(a, b, c, d, e, f, g, h, i, j, k, l);  \
	}
#define WRAP(name, bytes) WRAP_AS(long, name, bytes)
#define COUNT(name) WRAP(name, NO_PAYLOAD)

#define TYPE(word) ((MPI_Datatype)(word))
#define COMM(word) ((MPI_Comm)(word))
#define OF(count, type) payload((int)(count), TYPE(type))
#define MESSAGE ((int)d == MPI_PROC_NULL ? 0 : OF(b, c))
#define IN_PLACE ((void *)a == MPI_IN_PLACE)

WRAP(Send, MESSAGE) WRAP(Ssend, MESSAGE) WRAP(Rsend, MESSAGE) WRAP(Isend, MESSAGE) WRAP(Issend, MESSAGE)
WRAP(Recv, MESSAGE) WRAP(Irecv, MESSAGE) WRAP(Sendrecv, MESSAGE)
WRAP(Bcast, OF(b, c)) WRAP(Reduce, OF(c, d)) WRAP(Allreduce, OF(c, d)) WRAP(Scan, OF(c, d))
WRAP(Gather, IN_PLACE ? OF(e, f) : OF(b, c))
WRAP(Allgather, IN_PLACE ? OF(e, f) : OF(b, c))
WRAP(Alltoall, IN_PLACE ? OF(e, f) : OF(b, c))
WRAP(Allgatherv, IN_PLACE ? OF(((int *)e)[rank_in(COMM(h))], g) : OF(b, c))
WRAP(Alltoallv, payload(sum((int *)b, COMM(i)), TYPE(d)))
WRAP(Reduce_scatter, payload(sum((int *)c, COMM(f)), TYPE(d)))

COUNT(Barrier) COUNT(Cancel) COUNT(Cart_create) COUNT(Cart_get) COUNT(Cart_rank) COUNT(Cart_shift) COUNT(Comm_create)
COUNT(Comm_dup) COUNT(Comm_free) COUNT(Comm_group) COUNT(Comm_rank) COUNT(Comm_size) COUNT(Comm_split) COUNT(Finalized)
COUNT(Get_address) COUNT(Get_count) COUNT(Get_library_version) COUNT(Get_processor_name) COUNT(Get_version)
COUNT(Group_incl) COUNT(Init) COUNT(Initialized) COUNT(Iprobe) COUNT(Op_create) COUNT(Op_free) COUNT(Request_free)
COUNT(Test) COUNT(Testany) COUNT(Type_commit) COUNT(Type_contiguous) COUNT(Type_create_struct) COUNT(Type_free)
COUNT(Type_size) COUNT(Type_vector) COUNT(Wait) COUNT(Waitall) COUNT(Waitany)
WRAP_AS(double, Wtime, NO_PAYLOAD) WRAP_AS(double, Wtick, NO_PAYLOAD)
WRAP(Finalize, (world_rank = rank_in(MPI_COMM_WORLD), NO_PAYLOAD))
