/* A test double of an MPI whose handles are neither Open MPI's nor MPICH's, and a program that sends with it. */
__attribute__((noipa)) int PMPI_Init(int *argc, char ***argv)
{
	static volatile int ready;

	return ready++;
}

__attribute__((noipa)) int PMPI_Send(const void *data, int count, long type, int destination, int tag, long comm)
{
	static volatile int sent;

	sent += count;
	return 0;
}

int main(int argc, char **argv)
{
	return PMPI_Init(&argc, &argv) || PMPI_Send(argv, 5, 0x4c000405, 1, 0, 0x44000000);
}
