/* Runs a script from tests/generated/scripts.py: `interpreter SCRIPT LEDGER LIBRARIES [STEP]`.
 *
 * A line of the script is a step: a word and a number. The lines indented below a step are its block. Each process
 * counts its own calls in the file LEDGER, and prints a sum of their results as it ends. LIBRARIES is a folder with
 * second copies of libgomp and libcallee, for `load`. With STEP, only that step's block is run.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <omp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

void GOMP_barrier(void);
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
void GOMP_task(void (*)(void *), void *, void *, long, long, bool, unsigned, void **, int, void *);
long callee_leaf(long);
long callee_apply(void (*)(void *), void *, long);

#define MAX_STEPS 1024
#define MAX_RECORDS 1024
#define MAX_AT_ONCE 8
#define TICK SIGWINCH /* Its default action is none, so one that is pending at an exec does no harm. */

/* In the order of FUNCTIONS in tests/generated/runs.py. */
enum { BARRIER, PARALLEL, TASK, INIT_LOCK, SET_LOCK, UNSET_LOCK, LEAF, APPLY, ALLREDUCE, SENDRECV, FUNCTIONS };

struct record {
	long pid, sum, calls[FUNCTIONS];
};

/* What a block inherits from the steps around it. */
struct context {
	int step;
	struct record *record;
	void *gomp, *callee; /* the second copies, inside `load` */
	sigjmp_buf *catcher;
};

static struct {
	int depth;
	char word[16];
	long number;
} steps[MAX_STEPS];
static struct {
	long used;
	struct record records[MAX_RECORDS];
} *ledger;
static char **arguments;
static struct record *this_process;
static timer_t timer;
static volatile int ticks_left;
static __thread struct context *signalled;

#define COUNT(record, function) __atomic_add_fetch(&(record)->calls[function], 1, __ATOMIC_RELAXED)
#define CALL(function, library, name, ...) \
	(COUNT(context->record, function), \
	 context->library ? ((__typeof__(name) *)dlsym(context->library, #name))(__VA_ARGS__) : name(__VA_ARGS__))
#define REQUIRE(condition) ((condition) ? (void)0 : (perror(#condition), _exit(99)))

static void run_step(struct context *);

static void add(struct context *context, long value)
{
	__atomic_add_fetch(&context->record->sum, value, __ATOMIC_RELAXED);
}

static void say(struct context *context, const char *what, long number)
{
	char line[80];

	REQUIRE(write(1, line, sprintf(line, "line %d: %s %ld\n", context->step, what, number)) > 0);
}

static struct record *new_record(void)
{
	long index = __atomic_fetch_add(&ledger->used, 1, __ATOMIC_RELAXED);

	REQUIRE(index < MAX_RECORDS);
	ledger->records[index].pid = getpid();
	return &ledger->records[index];
}

static void run_block(void *outer)
{
	struct context context = *(struct context *)outer;
	int depth = steps[context.step].depth;

	while (steps[++context.step].depth > depth)
		if (steps[context.step].depth == depth + 1)
			run_step(&context);
}

static void *run_thread(void *context)
{
	run_block(context);
	return NULL;
}

static void on_signal(int number)
{
	run_block(signalled);
}

static void start_timer(void)
{
	timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 200000}, NULL);
}

/* It interrupts anything. How often depends on the machine, so its calls are counted but add nothing to the sum. */
static void on_tick(int number)
{
	int saved = errno;

	COUNT(this_process, LEAF);
	callee_leaf(0);
	if (ticks_left-- > 0)
		start_timer();
	errno = saved;
}

static void handle(int number, void (*handler)(int), int flags)
{
	REQUIRE(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags | SA_RESTART}, NULL) == 0);
}

static void send_signal(struct context *context)
{
#ifdef ALTERNATE_STACK
	static __thread stack_t stack = {.ss_size = 1 << 20};

	if (!stack.ss_sp) {
		stack.ss_sp = mmap(NULL, stack.ss_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		REQUIRE(sigaltstack(&stack, NULL) == 0);
	}
#endif
	signalled = context;
	raise(SIGUSR1);
}

static void run_ticking(struct context *context, long ticks)
{
	REQUIRE(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = TICK}, &timer) == 0);
	ticks_left = ticks;
	handle(TICK, on_tick, 0);
	start_timer();
	run_block(context);
	timer_delete(timer);
}

static void run_threads(struct context *context, long count)
{
	pthread_t threads[MAX_AT_ONCE];

	for (int i = 0; i < count; i++)
		REQUIRE(pthread_create(&threads[i], NULL, run_thread, context) == 0);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
}

static void finish(struct context *context, int status)
{
	say(context, "sum", context->record->sum);
	_exit(status);
}

static void await(struct context *context, pid_t child)
{
	int status;

	REQUIRE(child > 0 && waitpid(child, &status, 0) == child);
	say(context, "status", status);
}

static void run_child(struct context context, bool has_own_memory)
{
	context.record = new_record();
	if (has_own_memory)
		this_process = context.record;
	run_block(&context);
	finish(&context, 0);
}

static void run_forks(struct context *context, long count)
{
	pid_t children[MAX_AT_ONCE];

	for (int i = 0; i < count; i++)
		if ((children[i] = fork()) == 0)
			run_child(*context, true);
	for (int i = 0; i < count; i++)
		await(context, children[i]);
}

static void run_vfork(struct context *context)
{
	pid_t child = vfork();

	if (child == 0)
		run_child(*context, false);
	await(context, child);
}

/* Runs the block in a new image of this program: in this process, or in a child of posix_spawn. */
static void run_image(struct context *context, bool in_child)
{
	char step[16];
	char *line[] = {arguments[0], arguments[1], arguments[2], arguments[3], step, NULL};
	pid_t child;

	sprintf(step, "%d", context->step);
	if (!in_child) {
		say(context, "sum", context->record->sum);
		REQUIRE(execv(line[0], line) == 0);
	}
	REQUIRE(posix_spawn(&child, line[0], NULL, NULL, line, environ) == 0);
	await(context, child);
}

static void run_loaded(struct context context, bool gomp)
{
	char path[4096];

	snprintf(path, sizeof(path), "%s/%s", arguments[3], gomp ? "libgomp.so.1" : "libcallee.so");
	void *library = dlopen(path, RTLD_NOW);

	REQUIRE(library);
	*(gomp ? &context.gomp : &context.callee) = library;
	run_block(&context);
	REQUIRE(dlclose(library) == 0);
}

static void run_catching(struct context context)
{
	sigjmp_buf catcher;

	context.catcher = &catcher;
	if (!sigsetjmp(catcher, 1))
		run_block(&context);
}

static void use_lock(struct context *context, long times)
{
	omp_lock_t lock;

	CALL(INIT_LOCK, gomp, omp_init_lock, &lock);
	while (times--) {
		CALL(SET_LOCK, gomp, omp_set_lock, &lock);
		CALL(UNSET_LOCK, gomp, omp_unset_lock, &lock);
	}
}

#ifdef WITH_MPI
/* Both of the two ranks run the same script. */
static void exchange(struct context *context, long times)
{
	int rank, sum, other;

	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	while (times--) {
		COUNT(context->record, ALLREDUCE);
		MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		COUNT(context->record, SENDRECV);
		MPI_Sendrecv(&rank, 1, MPI_INT, !rank, 0, &other, 1, MPI_INT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		add(context, sum + other);
	}
}
#endif

static void run_step(struct context *context)
{
	long number = steps[context->step].number;
#define IS(name) (strcmp(steps[context->step].word, name) == 0)

	if (IS("barrier"))
		while (number--)
			CALL(BARRIER, gomp, GOMP_barrier);
	else if (IS("leaf"))
		while (number--)
			add(context, CALL(LEAF, callee, callee_leaf, number));
	else if (IS("lock"))
		use_lock(context, number);
	else if (IS("sleep"))
		usleep(1000 * number);
	else if (IS("repeat"))
		while (number--)
			run_block(context);
	else if (IS("apply"))
		add(context, CALL(APPLY, callee, callee_apply, run_block, context, context->step));
	else if (IS("task"))
		CALL(TASK, gomp, GOMP_task, run_block, context, NULL, sizeof(*context), 8, false, 0, NULL, 0, NULL);
	else if (IS("parallel"))
		CALL(PARALLEL, gomp, GOMP_parallel, run_block, context, number, 0);
	else if (IS("threads"))
		run_threads(context, number);
	else if (IS("signal"))
		send_signal(context);
	else if (IS("ticking"))
		run_ticking(context, number);
	else if (IS("catch"))
		run_catching(*context);
	else if (IS("jump"))
		siglongjmp(*context->catcher, 1);
	else if (IS("load"))
		run_loaded(*context, number);
	else if (IS("fork"))
		run_forks(context, number);
	else if (IS("vfork"))
		run_vfork(context);
	else if (IS("spawn") || IS("exec"))
		run_image(context, IS("spawn"));
	else if (IS("exit"))
		finish(context, number);
	else if (IS("die"))
		raise(number);
#ifdef WITH_MPI
	else if (IS("exchange"))
		exchange(context, number);
#endif
	else
		REQUIRE(!"a known step");
}

/* Steps are numbered by their line. Step 0 is the whole script. */
static void read_script(const char *path)
{
	FILE *file = fopen(path, "r");
	char line[200];

	REQUIRE(file);
	for (int i = 1; fgets(line, sizeof(line), file); i++) {
		REQUIRE(i < MAX_STEPS - 1 && sscanf(line, "%15s %ld", steps[i].word, &steps[i].number) == 2);
		steps[i].depth = 1 + strspn(line, " ") / 2;
	}
	fclose(file);
}

int main(int argc, char **argv)
{
	int file = open(argv[2], O_RDWR | O_CLOEXEC);

	REQUIRE(file >= 0 && ftruncate(file, sizeof(*ledger)) == 0);
	REQUIRE((ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
	arguments = argv;
	read_script(argv[1]);
	handle(SIGUSR1, on_signal, SA_NODEFER | SA_ONSTACK);
	struct context context = {.step = argc > 4 ? atoi(argv[4]) : 0, .record = this_process = new_record()};

#ifdef WITH_MPI
	MPI_Init(NULL, NULL);
	run_block(&context);
	MPI_Finalize();
#else
	run_block(&context);
#endif
	finish(&context, 0);
}
