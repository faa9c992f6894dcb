/*
 * Every kind of callback makes MPI calls that nothing else in the program makes. It writes the file "out".
 * The compiler may turn the last call of `on_free` and `on_query` into a jump.
 */
#include <mpi.h>
#include <stdio.h>

static volatile int after; /* keeps a callback's last call from being a tail call */
static MPI_Comm inner;

static int at_finalize(MPI_Comm comm, int key, void *value, void *state)
{
	MPI_File file;
	int rank, one = 1, sum;

	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_File_open(MPI_COMM_WORLD, "out", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
	MPI_File_write_at_all(file, 4 * rank, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
	MPI_File_close(&file);
	for (int i = 0; i < 10; i++)
		MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	return MPI_SUCCESS;
}

static int on_copy(MPI_Comm comm, int key, void *state, void *in, void *out, int *copied)
{
	int size;

	MPI_Comm_size(comm, &size);
	*copied = 0;
	return MPI_SUCCESS;
}

static int on_free(MPI_Comm comm, int key, void *value, void *state)
{
	return MPI_Comm_free(&inner);
}

static void on_error(MPI_Comm *comm, int *code, ...)
{
	int class;

	after = MPI_Error_class(*code, &class);
}

static int on_query(void *state, MPI_Status *status)
{
	MPI_Status_set_elements(status, MPI_BYTE, 0);
	return MPI_Status_set_cancelled(status, 0);
}

static int on_release(void *state) { return MPI_SUCCESS; }
static int on_cancel(void *state, int complete) { return MPI_SUCCESS; }

static void add(void *in, void *sum, int *count, MPI_Datatype *type)
{
	int size;

	MPI_Type_size(*type, &size);
	*(int *)sum += *(int *)in;
}

int play(void)
{
	MPI_Comm outer;
	MPI_Errhandler handler;
	MPI_Request request;
	MPI_Status status;
	MPI_Op op;
	int key, one = 1, sum = 0;

	MPI_Init(NULL, NULL);
	MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, NULL);
	MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);

	MPI_Comm_create_keyval(on_copy, on_free, &key, NULL);
	MPI_Comm_dup(MPI_COMM_WORLD, &outer);
	MPI_Comm_set_attr(outer, key, NULL);
	MPI_Comm_dup(outer, &inner);
	MPI_Comm_free(&outer);

	MPI_Comm_create_errhandler(on_error, &handler);
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
	for (int i = 0; i < 3; i++)
		MPI_Send("", 0, MPI_BYTE, 99, 0, MPI_COMM_WORLD);

	MPI_Grequest_start(on_query, on_release, on_cancel, NULL, &request);
	MPI_Grequest_complete(request);
	MPI_Wait(&request, &status);

	MPI_Op_create(add, 1, &op);
	for (int i = 0; i < 5; i++)
		MPI_Reduce_local(&one, &sum, 1, MPI_INT, op);
	MPI_Finalize();
	return sum != 5;
}

#ifndef AS_LIBRARY
int main(void)
{
	return play();
}
#endif
