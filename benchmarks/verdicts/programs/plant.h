/*
 * What the three programs share: their NAME=VALUE arguments, a step's work, the planted causes, and the board.
 * The board is a file that every rank and the runner map. board.py has its other side.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define CPU CLOCK_THREAD_CPUTIME_ID
#define WALL CLOCK_MONOTONIC
#define FOR_US(clock, us) for (int64_t end = now(clock) + 1000 * (us); now(clock) < end;)
#define SPIN(us) FOR_US(CPU, us) for (volatile int i = 0; i < 20000; i++)

struct step { int64_t work_ns, planted_ns, ended_ns; };
struct rank { int64_t pid, hung, tail_ns, steps; struct step step[MAX_STEPS]; };
/* The run that counts begins at step `origin`, which is rank 0's first after the cue. Until then it is -1. */
static volatile struct { int64_t cue, origin; struct rank rank[]; } *board;

static char **arguments;
static long steps, step_us, cpu_us, extra_us, late, onset, every, stretch, noise, endless, yield_us;
static volatile long sink;

static const char *text(const char *name)
{
	size_t length = strlen(name);

	for (char **each = arguments + 1; *each; each++)
		if (!strncmp(*each, name, length) && (*each)[length] == '=')
			return *each + length + 1;
	fprintf(stderr, "the argument %s=VALUE is missing\n", name);
	exit(2);
}

static long number(const char *name) { return atol(text(name)); }
static int is(const char *name, const char *value) { return !strcmp(text(name), value); }
static int is_planted(int rank) { return late >> rank & 1; }

static int64_t now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void read_arguments(char **argv)
{
	arguments = argv;
	steps = number("steps"), step_us = number("step_us"), cpu_us = number("cpu_us"), extra_us = number("extra_us");
	late = number("late"), onset = number("onset"), every = number("every"), stretch = number("stretch");
	noise = number("noise"), endless = number("endless"), yield_us = number("yield_us");

	int file = open(text("board"), O_RDWR);

	board = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (board == MAP_FAILED) {
		perror(text("board"));
		exit(2);
	}
	close(file);
}

/* With `pinned`, the planted rank has the last CPU and the others have the rest. */
static void arrive(int rank)
{
	cpu_set_t cpus;
	int last = CPU_SETSIZE - 1;

	if (number("pinned") && !sched_getaffinity(0, sizeof cpus, &cpus) && CPU_COUNT(&cpus) > 1) {
		while (!CPU_ISSET(last, &cpus))
			last--;
		CPU_CLR(last, &cpus);
		if (is_planted(rank)) {
			CPU_ZERO(&cpus);
			CPU_SET(last, &cpus);
		}
		sched_setaffinity(0, sizeof cpus, &cpus);
	}
	board->rank[rank].pid = getpid();
}

APART static void relax(long us) { SPIN(us); }
APART static void advance(long us) { sink = usleep(us); }
APART static void build_lists(long us) { SPIN(us) sink = i; }
APART static void next_batch(long us) { sink = usleep(us) + 1; }

APART static void resize(long us)
{
	FOR_US(CPU, us) {
		volatile char *grid = mmap(NULL, 1 << 19, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		for (int at = 0; at < 1 << 19; at += 4096)
			grid[at] = 1;
		munmap((void *)grid, 1 << 19);
	}
}

/* Large direct writes, because a small one takes less time on the disk than on the CPU and waiting for it. */
APART static void dump(int rank, long us)
{
	static char block[1 << 22] __attribute__((aligned(4096)));
	char name[32];

	snprintf(name, sizeof name, "dump.%d", rank);
	int file = open(name, O_WRONLY | O_CREAT | O_DSYNC | O_DIRECT, 0600);

	FOR_US(WALL, us)
		if (pwrite(file, block, sizeof block, 0) < 0) {
			perror("a direct write to /var/tmp, which must be on a disk");
			exit(2);
		}
	close(file);
}

/* Returns how long it took. The runner plants `preempted` and `throttled` from outside. */
static int64_t plant(int rank)
{
	int64_t began = now(WALL);

	if (is("cause", "compute"))
		build_lists(extra_us);
	else if (is("cause", "kernel"))
		resize(extra_us);
	else if (is("cause", "io"))
		dump(rank, extra_us);
	else if (is("cause", "sleep"))
		next_batch(extra_us);
	return now(WALL) - began;
}

/* Whether there is a step with this number. Every rank gets the same answer, as none is `steps` ahead of rank 0. */
static int has_step(int rank, long step)
{
	if (rank == 0 && board->cue && board->origin < 0)
		board->origin = step;
	return endless || board->origin < 0 || step < board->origin + steps;
}

static int is_late(int rank, long step)
{
	int64_t origin = board->origin;
	long counted = origin < 0 || step < origin ? 0 : step - origin;

	if (!is_planted(rank) || !every || counted < onset || step % every)
		return 0;
	return !stretch || counted / stretch % __builtin_popcountl(late) == __builtin_popcountl(late & ((1L << rank) - 1));
}

static void note_step(int rank, int64_t began, int64_t planted_ns)
{
	volatile struct rank *own = &board->rank[rank];
	int64_t ended = now(WALL);

	if (own->steps < MAX_STEPS) {
		own->step[own->steps] = (struct step){ ended - began, planted_ns, ended };
		own->steps++;
	}
}

/* A number from -100 to 100 that depends only on the seed and the arguments. */
static long scatter(long a, long b)
{
	uint64_t bits = (number("seed") * 1000003 + a) * 1000003 + b;

	for (int round = 0; round < 3; round++)
		bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
	return (long)((bits >> 32) % 201) - 100;
}

/* `load` is a percentage of the ordinary step. The ranks compute one after another, so none waits for a CPU. */
static void ordinary_work(int rank, long step, long load)
{
	long sleep_us = (step_us - cpu_us) * load / 100 * (10000 + noise * scatter(rank, step)) / 10000;
	long before_us = rank * cpu_us * load / 100;

	advance(before_us);
	relax(cpu_us * load / 100);
	advance(sleep_us - before_us);
}

static void work(int rank, long step, long load)
{
	int64_t began = now(WALL);

	ordinary_work(rank, step, load);
	note_step(rank, began, is_late(rank, step) ? plant(rank) : 0);
}

/* The fault that comes once, after the last step. */
static inline void work_on(int rank)
{
	if (is("fault", "finalize") && is_planted(rank))
		board->rank[rank].tail_ns = plant(rank);
}

/* Before Init or after Finalize, one rank works and the others do not. */
static inline void work_outside(const char *when)
{
	const char *rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");

	if (is("trap", when) && rank && atoi(rank) == 0)
		advance(steps * step_us / 2);
}

APART static void await_input(void)
{
	for (;;)
		pause();
}
