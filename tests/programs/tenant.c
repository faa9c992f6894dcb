/*
 * One job on a shared node, well-behaved or not. It obeys each line of its input, and answers "done".
 * With -DWITH_MPI, its poll is MPI_Iprobe.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ebpf_trace.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

void GOMP_barrier(void), GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
int thread_number(void) __asm__("omp_get_thread_num"); /* so that the compiler cannot merge calls */

#define TOP_BIT (1UL << 63)

static pthread_t spinner;
static atomic_bool spinning;
static atomic_long arrived;

static void poll_once(void)
{
#ifdef WITH_MPI
	int flag;

	MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &flag, MPI_STATUS_IGNORE);
#else
	thread_number();
#endif
}

static void mark_once(void)
{
	ebpf_trace_begin("step");
	ebpf_trace_end("step");
}

static void *spin(void *once)
{
	while (spinning)
		((void (*)(void))once)();
	return NULL;
}

static void *call_and_stay(void *unused)
{
	GOMP_barrier();
	arrived++;
	pause();
	return NULL;
}

/* Starts a thread with a page just above its stack that never arrives. Returns once another process waits for that page. */
static void freeze_a_reader(void)
{
	enum { SIZE = 1 << 20 };
	char *stack = mmap(NULL, SIZE + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct uffdio_register page = {{(unsigned long)stack + SIZE, 4096}, UFFDIO_REGISTER_MODE_MISSING};
	int faults = syscall(SYS_userfaultfd, 0);
	pthread_attr_t attributes;

	if (ioctl(faults, UFFDIO_API, &(struct uffdio_api){UFFD_API}) || ioctl(faults, UFFDIO_REGISTER, &page))
		exit(3);
	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, stack, SIZE);
	pthread_create(&spinner, &attributes, call_and_stay, NULL);
	if (read(faults, &(struct uffd_msg){}, sizeof(struct uffd_msg)) < 0)
		exit(3);
}

static void body(void *unused)
{
}

/* The call to a body with its top bit set faults. This mends the register, and the call is made again. */
static void mend(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	for (int i = 0; i < NGREG; i++)
		if (registers[i] == ((unsigned long)body | TOP_BIT))
			registers[i] = (unsigned long)body;
}

/* Calls GOMP_barrier from this many different addresses. */
static void from_many_sites(long sites)
{
	static const unsigned char call[] = {0x50, 0xff, 0xd7, 0x58, 0xc3}; /* push, call *%rdi, pop, ret */
	char *code = mmap(NULL, 8 * sites, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long i = 0; i < sites; i++)
		((void (*)(void (*)(void)))memcpy(code + 8 * i, call, sizeof(call)))(GOMP_barrier);
}

static void obey(const char *word, const char *text)
{
	long count = atol(text);

#define ON(name) else if (!strcmp(word, name))
	if (!*word) {
	} ON("barriers") {
		while (count--)
			GOMP_barrier();
	} ON("polls") { /* calmly */
		for (; count--; usleep(2000))
			poll_once();
	} ON("marks") {
		for (; count--; usleep(2000))
			mark_once();
	} ON("spin") {
		spinning = 1;
		pthread_create(&spinner, NULL, spin, strcmp(text, "marks") ? poll_once : mark_once);
	} ON("calm") {
		spinning = 0;
		pthread_join(spinner, NULL);
	} ON("threads") {
		pthread_t thread;

		arrived = 0;
		for (long i = 0; i < count; i++)
			pthread_create(&thread, NULL, call_and_stay, NULL);
		while (arrived < count)
			usleep(1000);
	} ON("freeze") {
		freeze_a_reader();
	} ON("sites") {
		from_many_sites(count);
	} ON("query") { /* an OpenMP function that takes no arguments */
		((int (*)(void))dlsym(RTLD_DEFAULT, text))();
	} ON("bad_body") {
		sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = mend, .sa_flags = SA_SIGINFO}, NULL);
		GOMP_parallel((void (*)(void *))((unsigned long)body | TOP_BIT), NULL, 1, 0);
	} ON("map") {
		int fd = open(text, O_RDONLY);

		if (mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0) == MAP_FAILED)
			exit(3);
		close(fd);
	} ON("plugin") { /* loads it, runs it, and unloads it */
		void *plugin = dlopen(text, RTLD_NOW);

		usleep(15000);
		((void (*)(void))dlsym(plugin, "run"))();
		dlclose(plugin);
	} else {
		exit(2);
	}
}

int main(int argc, char **argv)
{
	char line[512];

#ifdef WITH_MPI
	MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &(int){0});
#endif
	while (fgets(line, sizeof(line), stdin)) {
		char word[32] = "", text[480] = "";

		sscanf(line, "%31s %479s", word, text);
		obey(word, text);
		puts("done");
		fflush(stdout);
	}
	return 0;
}
